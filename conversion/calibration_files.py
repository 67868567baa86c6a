"""Calibration data from files, in the shapes that the float model takes."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from bittrue.conversion.from_onnx.module import OnnxModel
from bittrue.files import InputError, PathLike, brief, warn
from bittrue.files.forms import Recording, Sounds, usual_formula
from bittrue.files.samples import InputFiles, Shapes, parse_shape
from bittrue.files.stored import StoredArray
from bittrue.files.values import Batch, Shape
from bittrue.importer.data.reader import read_data
from bittrue.simulator.loading.provided_modules import provided

_TRIED_INPUTS = 2  # more than one, so that no layer takes the batch axis for its channel


def _possible_shapes(array: StoredArray) -> list[Shape]:
    """The likeliest comes first: torch's layout for an image, and a plain vector for a sound of one channel."""
    stored = array.shape[1:]
    if array.form is None:
        return [stored]
    usual = array.form.usual_shapes(stored)
    return sorted(usual, key=lambda shape: len(shape) > 1) if isinstance(array.form, Sounds) else usual


def _shape_for_port(array: StoredArray, declared: Shape) -> Shape:
    """`declared` is the shape of a file's input, with 0 for a size that it leaves open."""
    if array.form is not None and declared and all(declared):
        return declared
    possible = _possible_shapes(array)
    for shape in possible:
        if len(shape) == len(declared) and all(wanted in (0, size) for wanted, size in zip(declared, shape)):
            return shape
    return possible[0]  # the conversion reports that it is not the file's


def _shapes_for_module(model: nn.Module, arrays: Sequence[StoredArray]) -> Shapes:
    """A torch model does not declare its shapes, so they are the first on which a copy of it runs."""
    first_input, *other_inputs = (_possible_shapes(array) for array in arrays)
    candidates = [(shape, *(shapes[0] for shapes in other_inputs)) for shape in first_input]
    first = arrays[0]
    if first.form is None:
        return candidates[0]
    errors = []
    with torch.no_grad(), torch.random.fork_rng([]):
        trial = copy.deepcopy(model).eval().float()
        for shapes in candidates:
            try:
                trial(*(torch.zeros(_TRIED_INPUTS, *shape) for shape in shapes))
            except Exception as error:
                errors.append(error)
            else:
                return shapes
    raise InputError(
        f"the model does not run on inputs of shape {candidates[0][0]} ({brief(errors[0])}). "
        f"{first.form.origin(first.shape[1:])}"
    )


class CalibrationFiles:
    """A path for each of the model's inputs, or one that holds them all. `input_shapes` are texts of --input-shape."""

    def __init__(self, paths: Sequence[PathLike], input_shapes: Sequence[str] = ()) -> None:
        self.files = InputFiles([array for path in paths for array in read_data(path, provided).inputs])
        for array in self.files.arrays:
            if len(array.shape) < 2:
                raise InputError(f"{array}: has shape {array.shape}. Give a batch of inputs, along the first axis.")
        self._named_shapes = tuple(parse_shape(text) for text in input_shapes)

    def _shapes(self, model: nn.Module) -> Shapes:
        arrays = self.files.arrays
        if self._named_shapes:
            return self._named_shapes
        if not any(array.form for array in arrays):
            return tuple(array.shape[1:] for array in arrays)
        if not isinstance(model, OnnxModel):
            return _shapes_for_module(model, arrays)
        declared = [port.shape[1:] for port in model.ports]
        declared += [()] * len(arrays)  # the conversion reports a wrong number of files
        return tuple(_shape_for_port(array, port) for array, port in zip(arrays, declared))

    def warn_if_unscaled(self) -> None:
        """For a conversion that states no sensor."""
        for array in self.files.arrays:
            if isinstance(array.form, Recording) and array.dtype.kind != "f":
                warn(
                    f"{array}: the float model is given the stored {array.dtype.name} as they are. If it was trained "
                    f"on them scaled, say how, as with --sensor {usual_formula(array.dtype.name)}. To confirm that it "
                    "was not, add --sensor x."
                )

    def batches(self, model: nn.Module) -> Iterator[Batch]:
        return self.files.raw_batches(self._shapes(model))

    def first_batch(self, shapes: Shapes) -> Batch:
        """For the converted model's inputs, which are fewer than the files if the float model ignores some."""
        return next(InputFiles(self.files.arrays[: len(shapes)]).raw_batches(shapes))
