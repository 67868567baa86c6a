"""A model that is passed as a Python object: a torch module of chip layers, or a `Model` that was loaded before."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from bittrue.files import InputError, choose, values
from bittrue.graph.coding import Coding
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import HoldsModel, Model, settled
from bittrue.importer import conversion_record
from bittrue.simulator.analysis import python_batches
from bittrue.simulator.analysis.encoded_or_real import encoded_type, takes_indices
from bittrue.simulator.loading.converted import coding_of_loaded

if TYPE_CHECKING:
    from torch import nn

AnyModel: TypeAlias = "nn.Module | Model"

_IS_REAL = {"chip": False, "real": True}  # by input range
_SHAPES_ATTRIBUTE = "_shapes_of_its_folder"


def _encoding_of_conversion(model: AnyModel) -> Encoding | None:
    if isinstance(model, Model):
        return None if model.conversion is None else model.encoding
    record = conversion_record.of_module(model) if hasattr(type(model), "forward") else None
    return None if record is None else record.encoding


def _encoded_if_real(model: AnyModel, inputs: Any) -> Any:
    """A converted model's example, or its test inputs, may be its own integers or its float model's data."""
    coding = coding_of_loaded(model)
    if coding is None:
        return inputs
    arrays = values.as_arrays(inputs)
    if coding.encoding is not None:
        return coding.encoding.encode(inputs) if python_batches.is_plainly_real(coding.encoding, arrays) else inputs
    return coding.encoded(coding.floats(inputs)) if any(map(python_batches.has_fractions, arrays)) else inputs


def keep_shapes_with(module: "nn.Module", input_shapes: tuple[values.Shape, ...]) -> None:
    """For a module that was loaded from a folder, which tells its shapes. It then needs no example."""
    vars(module)[_SHAPES_ATTRIBUTE] = input_shapes


def example_for(model: AnyModel, example: Any) -> values.Batch:
    """The example as a checked batch. A `Model` or a converted module needs none, and then gets zeros.

    A converted model's example may also be its float model's data.
    """
    model = settled(model)
    encoding = _encoding_of_conversion(model)
    if example is not None:
        example = _encoded_if_real(model, example)
    if not isinstance(model, Model):
        if example is not None:
            return values.as_example(example)
        shapes = getattr(model, _SHAPES_ATTRIBUTE, None) if encoding is None else encoding.encoded_shapes
        if shapes is None:
            raise InputError("there is no example, and a module does not tell its inputs' shapes. Give a batch.")
        return tuple(np.zeros((1, *shape), np.int8) for shape in shapes)
    if example is None:
        zeros = [np.zeros((1, *shape), np.int8) for shape in model.input_shapes]
        return values.typed(zeros, model.input_types)
    if not model.input_types:
        example = values.as_example(example)
    return values.as_batch(example, model.input_shapes, model.input_types)


def batches_for(model: Model, inputs: Any) -> Iterator[values.Batch]:
    """`inputs` is a batch or an iterator of batches. Each is checked as it is reached."""
    given = inputs if isinstance(inputs, Iterator) else [inputs]
    encoded = (_encoded_if_real(model, batch) for batch in given)
    return (values.as_batch(batch, model.input_shapes, model.input_types) for batch in encoded)


def as_model(model: AnyModel, example: Any) -> Model:
    """Capture a module at the example's shapes. A `Model` is returned as it is, once the example is seen to fit."""
    model = settled(model)
    shapes = values.shapes_of(example_for(model, example))
    if isinstance(model, Model):
        return model
    from bittrue.layers.capture.captured import capture

    captured = capture(model, shapes)
    conversion = conversion_record.of_module(model)
    return captured if conversion is None else replace(captured, conversion=conversion)


def _is_conversion(model: Any) -> bool:
    """Whether this is the `Conversion` that `convert` returns.

    That class lies in a later folder and needs torch, so it is recognized by its attributes. A user's module may have
    the same ones, but is callable.
    """
    return not callable(model) and all(hasattr(model, name) for name in ("model", "encoding", "encode", "decode"))


def without_conversion(model: Any) -> AnyModel:
    """The integer model of a result of `bittrue.convert`. Anything else is returned as it is."""
    unwrapped: AnyModel = model.model if _is_conversion(model) else model
    return unwrapped


def range_by_first_batch(model: Any, batches: Iterable[Any]) -> tuple[str | None, Iterable[Any]]:
    """The input range for labelled batches that come without one, if their type tells it, and the same batches.

    A module that no folder gave is left out: its fractions may also be its integers in the training range, -1..1.
    """
    is_conversion = _is_conversion(model)
    if not (is_conversion or isinstance(model, Model | HoldsModel) or hasattr(model, _SHAPES_ATTRIBUTE)):
        return None, batches
    coding = Coding.of(model.encoding) if is_conversion else coding_of_loaded(settled(model))
    if coding is None:
        return None, batches
    remaining = iter(batches)
    first = list(itertools.islice(remaining, 1))
    batches = itertools.chain(first, remaining)
    if not first or not isinstance(first[0], tuple | list) or len(first[0]) != 2:  # which is reported later
        return None, batches
    given, _ = first[0]
    encoding = coding.encoding
    has_several_inputs = encoding is not None and len(encoding.inputs) > 1
    inputs = values.as_arrays(tuple(given) if isinstance(given, list) and has_several_inputs else given)
    if encoding is None:
        return ("real" if any(map(python_batches.has_fractions, inputs)) else None), batches
    takes_only_indices = all(port.counts for port in encoding.inputs)
    if not (is_conversion or takes_only_indices or python_batches.is_plainly_real(encoding, inputs)):
        return None, batches
    for port, array in zip(encoding.inputs, inputs):
        port.require_no_pixels(array)
    return "real", batches


class ScoredModel(NamedTuple):
    model: Model
    coding: Coding | None  # a converted model's, even if the data is encoded already
    is_real: bool  # whether the data is real, and so has still to be encoded


def as_scored_model(model: Any, example: Any, input_range: str | None) -> ScoredModel:
    """Like `as_model`, but it also takes a `Conversion`, which needs no example.

    `input_range` says whether the example and the data are real. By default only those of a `Conversion` are.
    """
    is_conversion = _is_conversion(model)
    is_real = is_conversion if input_range is None else choose("input range", input_range, _IS_REAL)
    if is_conversion:
        own_coding = Coding.of(model.encoding)
        return ScoredModel(as_model(model.model, example=None), own_coding, is_real)

    model = settled(model)
    coding = coding_of_loaded(model)
    if not is_real:
        if coding is not None and example is not None and not (isinstance(model, Model) and takes_indices(model)):
            dtype = encoded_type(model) if isinstance(model, Model) else "int8"
            encoded_example = _encoded_if_real(model, example)
            python_batches.require_encoded(values.as_arrays(encoded_example), dtype)
        return ScoredModel(as_model(model, example), coding, is_real=False)
    if isinstance(model, Model) and model.input_types and model.conversion is None:
        return ScoredModel(model, coding=None, is_real=True)  # its inputs' scales serve in place of encode
    if coding is None:
        raise InputError(
            "input_range='real' needs a converted model's encode, and this model comes without one. Evaluate what "
            "bittrue.convert returns, or what bittrue.load reads from the folder that it wrote."
        )
    encoded_example = None if example is None else coding.encoded(coding.floats(example))
    return ScoredModel(as_model(model, encoded_example), coding, is_real=True)


def is_conversion_in_training(model: AnyModel) -> bool:
    """Whether this is a converted module with float weights, which may have been fine-tuned and saved nowhere."""
    if isinstance(model, Model | HoldsModel) or conversion_record.of_module(model) is None:
        return False
    from bittrue.layers.capture.deploy import setting_of

    return not setting_of(model).simulate
