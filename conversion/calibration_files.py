"""Calibration data from files, in the shapes that the float model takes."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

from bittrue.files import InputError, PathLike, brief
from bittrue.files.forms import Sounds
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.samples import InputFiles, Shapes, parse_shape
from bittrue.files.stored import StoredArray
from bittrue.files.values import Batch, Shape, check_size
from bittrue.importer.data.reader import read_data
from bittrue.simulator.loading.provided_modules import provided

_TRIED_INPUTS = 2  # more than one, so that no layer takes the batch axis for its channel


def open_files(paths: Sequence[PathLike]) -> InputFiles:
    files = InputFiles([array for path in paths for array in read_data(path, provided).inputs])
    for array in files.arrays:
        if len(array.shape) < 2:
            raise InputError(f"{array}: has shape {array.shape}. Give a batch of inputs, along the first axis.")
    return files


def _possible_shapes(array: StoredArray) -> list[Shape]:
    """The likeliest comes first: torch's layout for an image, and a plain vector for a sound of one channel."""
    stored = array.shape[1:]
    if array.form is None:
        return [stored]
    usual = array.form.usual_shapes(stored)
    return sorted(usual, key=lambda shape: len(shape) > 1) if isinstance(array.form, Sounds) else usual


def _declared_shapes(path: Path) -> list[Shape]:
    """Of an ONNX file's inputs, without the batch axis. A size that is left open is 0."""
    graph = read_onnx(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    ports = [port for port in graph.input if port.name not in constants]
    return [tuple(max(axis.dim_value, 0) for axis in port.type.tensor_type.shape.dim[1:]) for port in ports]


def _shape_for_port(array: StoredArray, declared: Shape) -> Shape:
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


def shapes_for(model: nn.Module | Path, files: InputFiles, named: Sequence[str] = ()) -> Shapes:
    """The shape of each input. `named` has the texts of --input-shape."""
    if named:
        shapes = tuple(parse_shape(text) for text in named)
        for shape in shapes:
            check_size(shape)
        return shapes
    if not any(array.form for array in files.arrays):
        return tuple(array.shape[1:] for array in files.arrays)
    if isinstance(model, nn.Module):
        return _shapes_for_module(model, files.arrays)
    declared = _declared_shapes(model)
    declared += [()] * len(files.arrays)  # the conversion reports a wrong number of files
    return tuple(_shape_for_port(array, port) for array, port in zip(files.arrays, declared))


def batches_at(path: PathLike, model: nn.Module | PathLike) -> Iterator[Batch]:
    """The calibration that a caller in Python names by its path."""
    files = open_files([path])
    return files.raw_batches(shapes_for(model if isinstance(model, nn.Module) else Path(model), files))
