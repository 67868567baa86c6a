"""The tensors that a converted file and its source have in common, and how each pair is brought to the same steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.source_record import PairedLayer
from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph.model import Model, Run
from bittrue.importer.onnx.quantized.call import to_signed
from bittrue.importer.onnx.quantized.reading import QuantizedFile
from bittrue.importer.onnx.quantized.tensors import Integers, Reals
from bittrue.importer.tflite.coding import Port
from bittrue.simulator.compare.results import TensorKind
from bittrue.simulator.compare.source.results import Distance

_MOST_MOVED = 1e-4  # a portable form makes a scale larger by a few millionths, and the integers keep their meaning


class Steps(NamedTuple):
    """An int8 value `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    def is_kept_in(self, other: "Steps") -> bool:
        return self.zero_point == other.zero_point and math.isclose(self.scale, other.scale, rel_tol=_MOST_MOVED)

    def real(self, integers: Array) -> Array:
        return (integers.astype(np.float64) - self.zero_point) * self.scale

    def nearest(self, real: Array) -> Array:
        """Without saturation, which would hide a difference."""
        return np.rint(real.astype(np.float64) / self.scale) + self.zero_point

    def from_other(self, integers: Array, other: "Steps") -> Array:
        return integers if self.is_kept_in(other) else self.nearest(other.real(integers))

    def __str__(self) -> str:
        return f"the scale {self.scale:.6g} and the zero point {self.zero_point}"


@dataclass
class Pair:
    distance: Distance
    values: Callable[[Run, Run], tuple[Array, Array]]  # from the source's run and the converted file's, both alike
    mismatch: str = ""  # how the steps of the two differ, if they do

    def __post_init__(self) -> None:
        self.distance.is_requantized = bool(self.mismatch)


def _mismatch(source: Steps | None, converted: Steps) -> str:
    if source is None:
        return f"the source gives it in float, and it was rounded to {converted} for this comparison"
    return "" if source.is_kept_in(converted) else f"it has {converted}, and as int8 the source's has {source}"


def _steps_in_source(source: QuantizedFile, tensor: str) -> Steps | None:
    known = source.tensors.get(tensor)
    if not isinstance(known, Integers | Reals) or known.quantization is None:
        return None
    return Steps(float(known.quantization.scale), known.quantization.zero_point)


def layer_pair(model: Model, source: QuantizedFile, paired: PairedLayer, kind: TensorKind = "layer") -> Pair | None:
    """None unless both files have that layer, with the same number of values along each axis."""
    tensor = source.tensors.get(paired.tensor)
    source_steps = _steps_in_source(source, paired.tensor)
    if not isinstance(tensor, Integers) or source_steps is None or paired.layer not in model.layer_shapes:
        return None
    source_layer = tensor.expression.name
    source_shape = tensor.shape[1:]
    value = model.graph.values[paired.layer]
    has_these_axes = sorted(paired.order) == list(range(len(source_shape)))
    has_this_size = math.prod(source_shape) == math.prod(tensor.shape) == math.prod(value.shape)
    if source_layer not in source.layers or value.scale is None or not (has_these_axes and has_this_size):
        return None
    steps = Steps(value.scale, value.zero_point)

    def values(expected: Run, actual: Run) -> tuple[Array, Array]:
        found = actual.layers[paired.layer]
        wanted = expected.layers[source_layer].reshape(len(found), *source_shape)
        reordered = wanted.transpose(0, *(axis + 1 for axis in paired.order))
        return reordered.reshape(found.shape), source_steps.from_other(found, steps)

    return Pair(Distance(paired.layer, kind, source_name=source_layer), values, _mismatch(source_steps, steps))


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def require_same_shape(name: str, in_source: Shape, port: Port) -> None:
    if _long_axes(in_source) != _long_axes(port.float_shape):
        raise InputError(
            f"its {name} has shape {in_source}, and the model was converted from one of {port.float_shape}. "
            "Give the file that was converted."
        )


def output_pair(source: QuantizedFile, index: int, port: Port) -> Pair:
    """For an output of which the conversion left nothing to the host."""
    name = source.file.graph.output[index].name
    require_same_shape(f"output '{name}'", source.model.output_shapes[index], port)
    tensor = source.tensors.get(name)
    source_steps = _steps_in_source(source, name)
    steps = Steps(port.scale, port.zero_point)
    common = source_steps or steps

    def values(expected: Run, actual: Run) -> tuple[Array, Array]:
        found = common.from_other(port.in_float_layout(actual.outputs[index]), steps)
        wanted = expected.outputs[index].reshape(found.shape)
        if isinstance(tensor, Integers):
            return to_signed(wanted.astype(np.int64), tensor.dtype), found
        return common.nearest(wanted), found

    return Pair(Distance(f"output{index}", "output", source_name=name), values, _mismatch(source_steps, steps))


def source_input(source: Model, index: int, port: Port, encoded: Array) -> Array:
    """The real values that the converted file's bytes stand for, as the source takes them."""
    value = list(source.graph.inputs.values())[index]
    steps = Steps(port.scale, port.zero_point)
    real = steps.real(port.in_float_layout(encoded)).reshape(len(encoded), *value.shape)
    if value.dtype == "float32":
        return real.astype(np.float32)
    own = Steps(value.scale or 1.0, value.zero_point)  # bytes without a scale are cast to float
    offset = to_signed(0, value.dtype)
    return own.nearest(real).clip(LOWEST - offset, HIGHEST - offset).astype(value.dtype)
