"""The graph that a TFLite file is read into.

A tensor's first axis is the batch if it has size 1. Any other tensor is taken whole, once for each input.
"""

import math
from dataclasses import replace

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import MAX_TENSOR_VALUES, Shape, check_size
from bittrue.graph import int8_ops, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import input_name
from bittrue.graph.ops import Value
from bittrue.importer.tflite.flatbuffer import Tensor
from bittrue.targets.tflite_micro.multipliers import Precision
from bittrue.targets.tflite_micro.target import MicroBuild

_MOST_KEPT = 4 * MAX_TENSOR_VALUES  # bytes of constants and indices, counted at each use


def one_input(shape: Shape) -> Shape:
    return shape[1:] if len(shape) > 1 and shape[0] == 1 else shape or (1,)


def value_of(tensor: Tensor) -> Value:
    check_size(shape := one_input(tensor.shape))
    if tensor.dtype == "float32":
        return Value(shape, dtype="float32")
    low = 0 if tensor.dtype == "uint8" else -128
    if not (len(tensor.scales) and len(tensor.zeros) and 1e-30 < tensor.scales[0] < 1e30):
        raise InputError(f"'{tensor.name}' has no usable scale. Convert the model with full integer quantization.")
    if not low <= tensor.zeros[0] <= low + 255:
        raise InputError(f"'{tensor.name}' has the zero point {tensor.zeros[0]}, which its type cannot hold.")
    return Value(shape, low, low + 255, float(tensor.scales[0]), int(tensor.zeros[0]), tensor.dtype)


class Builder(GraphBuilder):
    def __init__(self, inputs: list[Tensor], target: MicroBuild) -> None:
        super().__init__(target, [value_of(x) for x in inputs])
        self._float32_multipliers = target.float32_multipliers
        self.layer, self._kept = "", 0
        self.names = {tensor.number: input_name(index) for index, tensor in enumerate(inputs)}

    def precision(self, kind: str) -> Precision:
        """In which the target forms the multipliers of this kind of operator."""
        return np.float32 if kind in self._float32_multipliers else np.float64

    def keep(self, size: int) -> None:
        self._kept += size
        if self._kept > _MOST_KEPT:
            raise InputError(f"the network's constants are past the limit of {_MOST_KEPT:,} bytes.")

    def step(self, op: ops.Op, *inputs: str) -> str:
        name = self.add(op, inputs, f"{self.layer}/{len(self.nodes)}", self.layer)
        check_size(self.values[name].shape)
        return name

    def reshaped(self, x: str, shape: Shape) -> str:
        if math.prod(shape) != math.prod(found := self.values[x].shape):
            raise InputError(f"it takes {found} for {shape}, which has another size.")
        return x if shape == found else self.step(ops.Reshape(shape), x)

    def read(self, tensor: Tensor, shape: Shape | None = None) -> str:
        """In the file's own shape, unless another is given."""
        shape = shape or tensor.shape or (1,)
        if tensor.number in self.names:
            return self.reshaped(self.names[tensor.number], shape)
        if tensor.data is None or tensor.dtype == "float32":
            raise InputError(
                f"its operand '{tensor.name}' is no quantized constant, and nothing before it computes that."
            )
        self.keep(tensor.values.size)
        return self.step(int8_ops.Constant(result=value_of(tensor), values=tensor.values.reshape(shape)), input_name(0))

    def take(self, x: str, axis: int, indices: "range | np.ndarray") -> str:
        size = self.values[x].shape[axis]
        self.keep(64 * len(indices))
        if not len(indices) or not 0 <= min(indices) <= max(indices) < size:
            raise InputError(f"it takes nothing, or more than there is, from an axis of {size}.")
        picked = tuple(map(int, indices))
        return x if len(picked) == size and picked == tuple(range(size)) else self.step(ops.Take(axis, picked), x)

    def end_layer(self, x: str, tensor: Tensor) -> None:
        """Whatever only moves values leaves them as they are stored, so the result takes on the tensor's scale."""
        declared, found = value_of(tensor), self.values[x]
        if [size for size in found.shape if size > 1] != [size for size in tensor.shape if size > 1]:
            raise InputError(f"its result has shape {found.shape}, and the file says {tensor.shape}.")
        if found.dtype != declared.dtype or tensor.number in self.names:
            raise InputError("its result has another type than the file says, or is written twice.")
        self.names[tensor.number] = self.add(
            int8_ops.Retype(result=replace(declared, low=found.low, high=found.high)), [x], self.layer, self.layer
        )
