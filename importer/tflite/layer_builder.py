"""What the function for an operator works with: the operator's operands and options, and a body to add nodes to.

A file describes one inference, and the graph a batch. If a tensor's first axis has size 1, that axis becomes the
batch. Any other tensor is taken whole, once for each input of the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bittrue.files import InputError
from bittrue.files.tflite.model import Operator, Tensor
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Shape, check_size, without_batch_axis
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import State, input_name
from bittrue.graph.ops.value import INT32_RANGE, is_within
from bittrue.targets.tflite_micro.arithmetic import ACTIVATION_LIMITS, quantize_limit
from bittrue.targets.tflite_micro.target import MicroBuild, kernel_of

_MOST_CONSTANT_BYTES = 4 * MAX_TENSOR_VALUES  # of constants and indices, counted at each use
_BYTES_PER_INDEX = 64  # as Python holds them


def value_of(tensor: Tensor) -> ops.Value:
    """What the file declares of a tensor. Of the integers, only int32 may lack a scale. A bool becomes an int8."""
    shape = without_batch_axis(tensor.shape)
    check_size(shape)
    if tensor.dtype == "float32":
        return ops.Value(shape, dtype="float32")
    if tensor.dtype == "bool":
        return ops.Value(shape, 0, 1)
    if tensor.dtype == "int32" and not tensor.scale:
        return ops.Value(shape, *INT32_RANGE)
    if tensor.scale is None or not len(tensor.zero_points) or not 1e-30 < tensor.scale < 1e30:
        raise InputError(f"'{tensor.name}' has no usable scale. Convert the model with full integer quantization.")
    limits = np.iinfo(tensor.dtype)
    if not limits.min <= tensor.zero_point <= limits.max:
        raise InputError(f"'{tensor.name}' has the zero point {tensor.zero_point}, which its type cannot hold.")
    return ops.Value(shape, int(limits.min), int(limits.max), tensor.scale, tensor.zero_point, tensor.dtype)


class NetworkBuilder(GraphBuilder):
    """The graph that one file is read into."""

    def __init__(self, inputs: Sequence[Tensor], target: MicroBuild) -> None:
        super().__init__([value_of(tensor) for tensor in inputs])
        self.target = target
        self.names = {tensor: input_name(index) for index, tensor in enumerate(inputs)}  # of what is computed so far
        self.states: dict[Tensor, State] = {}  # of each variable tensor that is read so far
        self.initial_values: dict[Tensor, Array] = {}
        self._constant_bytes = 0

    def reserve(self, size: int) -> None:
        """Count bytes of constants. A small file that uses one large constant many times is refused by this."""
        self._constant_bytes += size
        if self._constant_bytes > _MOST_CONSTANT_BYTES:
            raise InputError(f"the network's constants are past the limit of {_MOST_CONSTANT_BYTES:,} bytes.")


class LayerBuilder:
    """Builds the layer for one result of one operator. Nearly all operators have only one."""

    def __init__(self, network: NetworkBuilder, operator: Operator, result_index: int, name: str) -> None:
        self._network = network
        self._name = name
        self.operator = operator
        self.options = network.target.options_of(operator)
        self.result_index = result_index
        self.result = operator.outputs[result_index]
        self.target = network.target
        self.kernel = kernel_of(operator)
        self.arithmetic = network.target.arithmetic(self.kernel)

    # What the file says

    def operands(self, count: int, first: int = 0) -> list[Tensor]:
        """So many operands, none of which may be left out."""
        found = [tensor for tensor in self.operator.inputs[first : first + count] if tensor is not None]
        if len(found) < count:
            raise InputError(f"it has {len(found)} operand(s), and needs {count}.")
        return found

    def optional_operand(self, index: int) -> Tensor | None:
        return self.operator.inputs[index] if index < len(self.operator.inputs) else None

    def option_pair(self, pattern: str, rows: str = "H", columns: str = "W") -> tuple[int, int]:
        """An option for the rows and one for the columns, such as strideH and strideW for "stride{}"."""
        pair = (self.options.get(pattern.format(rows), 1), self.options.get(pattern.format(columns), 1))
        if not 1 <= min(pair) <= max(pair) < 2**15:
            raise InputError(f"its {pattern.format('')} is {pair}.")
        return pair

    def activation_range(self) -> ops.Range:
        """Where the result is clamped: at the ends of its type, or sooner by a fused activation."""
        result = value_of(self.result)
        activation = self.options.get("fusedActivationFunction", 0)
        if activation not in ACTIVATION_LIMITS:
            raise InputError("it has a fused activation other than ReLU, ReLU6 and ReLU1.")
        real_low, real_high = ACTIVATION_LIMITS[activation]
        low = result.low if real_low is None else quantize_limit(real_low, result)
        high = result.high if real_high is None else quantize_limit(real_high, result)
        return low, high

    def to_result(self, multiplier: ops.Multiplier) -> ops.Rescale:
        """The rescale that ends most operators: this multiplier, then the result's zero point and activation."""
        return ops.Rescale(multiplier, output_zero=value_of(self.result).zero_point, clamp=self.activation_range())

    # Adding nodes. Each of these methods returns the name of a tensor of the graph.

    def add(self, op: ops.Op, *inputs: str) -> str:
        name = self._network.add(op, inputs, f"{self._name}/{len(self._network.nodes)}", self._name)
        check_size(self.value(name).shape)
        return name

    def value(self, name: str) -> ops.Value:
        return self._network.values[name]

    def read(self, tensor: Tensor, shape: Shape | None = None) -> str:
        """An operand, computed or constant. It has the shape that the file declares, unless another is given."""
        shape = shape or tensor.shape or (1,)
        if tensor in self._network.names:
            return self.reshape(self._network.names[tensor], shape)
        if tensor.data is not None and tensor.dtype == "bool":
            return self.constant((tensor.data != 0).astype(np.int8).reshape(shape))
        if tensor.data is None or tensor.dtype not in ("int8", "uint8", "int16"):
            raise InputError(
                f"its operand '{tensor.name}' is no quantized constant, and nothing before it computes that."
            )
        declared = value_of(tensor)
        name = self.add(ops.Constant(tensor.values.reshape(shape)), input_name(0))
        self._network.set_quantization(declared.scale, declared.zero_point)
        return name

    def read_state(self, variable: Tensor, initial: Array) -> str:
        """What a variable tensor holds by now. `initial` is what it holds before the first inference."""
        if variable not in self._network.states:
            declared = value_of(variable)
            self._network.reserve(initial.nbytes)
            name = self.add(ops.Constant(initial.reshape(declared.shape), is_initial=True), input_name(0))
            self._network.set_quantization(declared.scale, declared.zero_point)
            self._network.states[variable] = State(name, name)
            self._network.initial_values[variable] = initial
        return self._network.states[variable].written

    def write_state(self, variable: Tensor, x: str) -> None:
        """Leave these values in a variable tensor that was read. They must have its type."""
        declared = value_of(variable)
        assert self.value(x).dtype == declared.dtype
        name = self.add(ops.Reshape(declared.shape), x)
        self._network.set_quantization(declared.scale, declared.zero_point)
        self._network.states[variable] = replace(self._network.states[variable], written=name)

    def constant(self, values: Array) -> str:
        """Integers without a scale."""
        self.reserve(values.nbytes)
        return self.add(ops.Constant(values), input_name(0))

    def read_broadcast(self, tensors: Sequence[Tensor]) -> list[str]:
        """Operands that broadcast, with axes of size 1 put in front until they have one rank."""
        if len({tensor.dtype in ("int32", "int64") for tensor in tensors}) > 1:
            raise InputError(f"its operands are {' and '.join(tensor.dtype for tensor in tensors)}.")
        rank = max(1, *(len(tensor.shape) for tensor in tensors))
        return [self.read(tensor, (1,) * (rank - len(tensor.shape)) + tensor.shape) for tensor in tensors]

    def reshape(self, x: str, shape: Shape) -> str:
        found = self.value(x).shape
        if math.prod(shape) != math.prod(found):
            raise InputError(f"it takes {found} for {shape}, which has another size.")
        return x if shape == found else self.add(ops.Reshape(shape), x)

    def reserve(self, size: int) -> None:
        """Call this before making constants or nodes that take so many bytes."""
        self._network.reserve(size)

    def require_result_shape(self, shape: Shape) -> None:
        """For a kernel that takes its sizes from the declared result by position, so that axes of size 1 count."""
        if shape != self.result.shape:
            raise InputError(f"its result has shape {shape}, and the file says {self.result.shape}.")

    def reserve_indices(self, count: int) -> None:
        """Call this before working out so many indices."""
        self._network.reserve(_BYTES_PER_INDEX * count)

    def take(self, x: str, axis: int, indices: range | Array) -> str:
        size = self.value(x).shape[axis]
        self.reserve_indices(len(indices))
        if not len(indices) or not 0 <= min(indices) <= max(indices) < size:
            raise InputError(f"it takes nothing, or more than there is, from an axis of {size}.")
        picked = tuple(map(int, indices))
        takes_all = len(picked) == size and picked == tuple(range(size))
        return x if takes_all else self.add(ops.Take(axis, picked), x)

    def finish(self, x: str) -> None:
        """End the layer with the node that has its name, and the shape and the scale that the file declares."""
        declared = value_of(self.result)
        found = self.value(x)
        if [size for size in found.shape if size > 1] != [size for size in self.result.shape if size > 1]:
            raise InputError(f"its result has shape {found.shape}, and the file says {self.result.shape}.")
        is_wide = declared.dtype in ("int16", "int32") and found.dtype != "float32"
        has_its_type = is_within(found.range, declared.range) if is_wide else found.dtype == declared.dtype
        if not has_its_type or self.result in self._network.names:
            raise InputError("its result has another type than the file says, or is written twice.")
        if found.dtype != declared.dtype:
            x = self.add(ops.Clamp(*declared.range, declared.dtype), x)
        self._network.names[self.result] = self._network.add(ops.Reshape(declared.shape), [x], self._name, self._name)
        self._network.set_quantization(declared.scale, declared.zero_point)


def constant_integers(tensor: Tensor, count: int, only_type: str | None = None) -> list[int]:
    """An operand that is a constant list, such as of axes or sizes. Some kernels read it in only one type."""
    if only_type not in (None, tensor.dtype):
        raise InputError(f"its operand '{tensor.name}' is {tensor.dtype}, and tflite-micro takes only {only_type}.")
    if tensor.dtype not in ("int32", "int64") or tensor.values.size != count:
        raise InputError(f"its operand '{tensor.name}' is not {count} whole number(s).")
    return tensor.values.ravel().tolist()
