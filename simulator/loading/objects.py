"""A model that is passed as a Python object: a torch module of chip layers, or a `Model` that was loaded before."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from bittrue.files import InputError, choose, values
from bittrue.graph.coding import Coding
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import HoldsModel, Model, settled
from bittrue.importer import conversion_record
from bittrue.simulator.analysis.python_batches import require_encoded
from bittrue.simulator.loading.converted import coding_of_loaded

if TYPE_CHECKING:
    from torch import nn

AnyModel: TypeAlias = "nn.Module | Model"

_IS_REAL = {"chip": False, "real": True}  # by input range


def _encoding_of_conversion(model: AnyModel) -> Encoding | None:
    if isinstance(model, Model):
        return None if model.conversion is None else model.encoding
    record = conversion_record.of_module(model) if hasattr(type(model), "forward") else None
    return None if record is None else record.encoding


def example_for(model: AnyModel, example: Any) -> values.Batch:
    """The example as a checked batch. A `Model` or a converted module needs none, and then gets zeros."""
    model = settled(model)
    if not isinstance(model, Model):
        if example is not None:
            return values.as_example(example)
        encoding = _encoding_of_conversion(model)
        if encoding is None:
            raise InputError("there is no example, and a module does not tell its inputs' shapes. Give a batch.")
        return tuple(np.zeros((1, *shape), np.int8) for shape in encoding.encoded_shapes)
    if example is None:
        zeros = [np.zeros((1, *shape), np.int8) for shape in model.input_shapes]
        return values.typed(zeros, model.input_types)
    if not model.input_types:
        example = values.as_example(example)
    return values.as_batch(example, model.input_shapes, model.input_types)


def batches_for(model: Model, inputs: Any) -> Iterator[values.Batch]:
    """`inputs` is a batch or an iterator of batches. Each is checked as it is reached."""
    given = inputs if isinstance(inputs, Iterator) else [inputs]
    return (values.as_batch(batch, model.input_shapes, model.input_types) for batch in given)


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
        if coding is not None and example is not None:
            require_encoded(values.as_arrays(example))
        return ScoredModel(as_model(model, example), coding, is_real=False)
    if isinstance(model, Model) and model.input_types and model.conversion is None:
        return ScoredModel(model, coding=None, is_real=True)  # its inputs' scales serve in place of encode
    if coding is None:
        raise InputError(
            "input_range='real' needs a converted model's encode, and this model comes without one. Evaluate what "
            "bittrue.convert returns, or what bittrue.load reads from the model.py or model.tflite that it wrote."
        )
    encoded_example = None if example is None else coding.encoded(coding.floats(example))
    return ScoredModel(as_model(model, encoded_example), coding, is_real=True)


def is_conversion_in_training(model: AnyModel) -> bool:
    """Whether this is a converted module with float weights, which may have been fine-tuned and saved nowhere."""
    if isinstance(model, Model | HoldsModel) or conversion_record.of_module(model) is None:
        return False
    from bittrue.layers.capture.deploy import setting_of

    return not setting_of(model).simulate
