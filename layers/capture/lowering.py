"""Turning the trace of a model's `forward` into a graph.

A trace lists *steps*: calls of chip layers and of torch functions. Each step that the chip's integers can express
becomes nodes of the graph: a layer, or *glue* such as a reshape, a concatenation or a clamp. What becomes of any other
step depends on where it is. After the last layers, it belongs to the host's *tail*, and the graph stops before it. If a
layer reads its result, it is an *obstacle*, and the model has no graph.

A layer's final scale is a power of two. Glue works on the integers, so that scale is carried along as an exponent, to
the graph's outputs. An `Output` is such a pair of a tensor and an exponent.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bittrue.files import UnsupportedError
from bittrue.files.values import LOWEST, Shape
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Output
from bittrue.layers.arithmetic.parameters import per_axis
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture import movement
from bittrue.layers.capture.buffers import BLANKS, Buffer
from bittrue.layers.capture.tracing import Escape, Ref, Step, Trace, leaves
from bittrue.layers.weighted import WeightedLayer

Operations = Callable[[ChipLayer], Mapping[str, ops.Op]]  # gives a layer's body: its operations in order, by name

_JOINS = ("cat", "concat", "concatenate", "stack")


@dataclass(frozen=True)
class Lowered:
    """Either a graph, which stops before any tail, or the obstacle to one."""

    graph: Graph | None
    obstacle: Step | Escape | None
    tail: tuple[Step, ...]
    hosted: tuple[bool, ...]  # for each of the module's outputs, whether the host computes it


def _is_finite_number(bound: Any) -> bool:
    return isinstance(bound, int | float) and math.isfinite(bound)


class _Lowering(GraphBuilder):
    """The graph so far, and where it holds each traced tensor."""

    def __init__(self, trace: Trace, operations: Operations) -> None:
        super().__init__([ops.Value(ref.shape[1:]) for ref in trace.inputs])
        self._operations = operations
        self._batch_size = trace.inputs[0].shape[0]
        self._buffers: dict[Ref, Buffer] = {}  # tensors filled piece by piece. They get nodes once they are read
        self.known = {ref: Output(name) for ref, name in zip(trace.inputs, self.values)}

    def lower(self, step: Step) -> bool:
        """Add the step to the graph. Returns False if the graph cannot express it."""
        if step.layer is None and (step.name in BLANKS or step.name == "__setitem__"):
            buffer = self._buffer_after(step)
            if buffer is not None:
                self._buffers[step.outputs[0]] = buffer
            return buffer is not None

        if not all(self.resolve(ref) for ref in step.inputs):
            return False
        results = self._add_step(step)
        if results is None:
            return False
        # A join is checked part by part, before the parts are shifted to a common exponent.
        if step.name not in _JOINS and not all(map(self._is_exact_in, step.outputs, results)):
            return False
        self.known.update(zip(step.outputs, results))
        return True

    def resolve(self, ref: Ref) -> bool:
        """Whether the graph holds this tensor. A buffer is gathered from its parts now, if they share an exponent."""
        if ref not in self.known and ref in self._buffers:
            buffer = self._buffers[ref]
            exponents = {self.known[part].exponent for part in buffer.parts}
            if len(exponents) == 1:
                self.known[ref] = self._gather(buffer)
        return ref in self.known

    def _add_step(self, step: Step) -> Sequence[Output] | None:
        if step.layer is not None:
            return self._add_chip_layer(step, step.layer)
        moves = movement.moves(step)
        if moves is not None:
            return [self._apply(chain, self._operand(step)) for chain in moves]
        rule = _GLUE_RULES.get(step.name.strip("_"))  # `relu_` is `relu` in place
        result = rule(self, step) if rule else None
        return None if result is None else [result]

    def _operand(self, step: Step) -> Output:
        return self.known[step.inputs[0]]

    def _apply(self, chain: Iterable[ops.Op], source: Output) -> Output:
        """Add operations that each read the one before. The exponent stays as it is."""
        tensor = source.tensor
        for op in chain:
            tensor = self.add(op, [tensor])
        return Output(tensor, source.exponent)

    def _is_exact_in(self, ref: Ref, result: Output) -> bool:
        """Whether the dtype of the model's tensor holds every value that the graph's tensor can have."""
        if ref.dtype is torch.float32:
            return self.values[result.tensor].magnitude <= ops.FLOAT32_EXACT
        return ref.dtype is torch.float64

    def _add_chip_layer(self, step: Step, layer: ChipLayer) -> list[Output] | None:
        has_constant_operand = len(step.inputs) != len(step.args)
        if has_constant_operand or any(ref.shape[0] != self._batch_size for ref in step.inputs):
            return None
        operands = [self.known[ref].tensor for ref in step.inputs]
        limit = layer.input_magnitude if isinstance(layer, WeightedLayer) else -LOWEST
        for operand in operands:
            value = self.values[operand]
            if value.low < -limit or value.high >= limit:
                raise UnsupportedError(
                    f"{step.name}: its input can be wider than 8 bits. Only a network's last layers can have wide=True."
                )
        exponent = int(layer.exponent)
        result = self.add_layer(step.name, self._operations(layer), operands, exponent)
        return [Output(result, exponent)]

    # Buffers.

    def _buffer_before(self, target: Ref | torch.Tensor, shape: Shape) -> Buffer | None:
        """What the target of an assignment holds. A tensor that does not depend on the inputs must be all zeros."""
        if not isinstance(target, Ref):
            return None if target.any() else Buffer.blank(shape)
        if target in self._buffers:
            return self._buffers[target]
        return Buffer.holding(target) if target in self.known else None

    def _buffer_after(self, step: Step) -> Buffer | None:
        """What a step that makes a blank tensor, or assigns to part of one, leaves in that tensor."""
        result = step.outputs[0]
        if result.shape[:1] != (self._batch_size,):
            return None
        if step.name in BLANKS:
            return Buffer.blank(result.shape)
        target, index, part = step.args
        index_depends_on_data = any(isinstance(leaf, Ref) for leaf in leaves(index))
        if index_depends_on_data or not isinstance(part, Ref):
            return None
        before = self._buffer_before(target, result.shape)
        part_fits = self.resolve(part) and self._is_exact_in(result, self.known[part])
        return before.assigned(step) if before and part_fits else None

    def _gather(self, buffer: Buffer) -> Output:
        """Flatten and join the buffer's parts, and pick each of its elements from those."""
        parts = [self._apply([ops.Reshape((math.prod(ref.shape[1:]),))], self.known[ref]) for ref in buffer.parts]
        joined = parts[0]
        if len(parts) > 1:
            joined = Output(self.add(ops.Concat(0), [part.tensor for part in parts]), joined.exponent)
        if (buffer.sources < 0).any():  # what was never assigned has source -1, so append a zero
            joined = self._apply([ops.Pad(((0, 1),))], joined)
        (size,) = self.values[joined.tensor].shape
        return self._apply(movement.recognize(buffer.sources % size, (size,)), joined)

    # The rules for glue. Each returns None if the graph cannot express the call with these arguments.

    def concat(self, step: Step) -> Output | None:
        parts = step.argument(0, "tensors")
        result = step.outputs[0]
        dim = step.argument(1, "dim", step.kwargs.get("axis", 0))
        axis = dim % len(result.shape) - 1  # the graph does not count the batch axis
        has_constant_part = len(parts) != len(step.inputs)
        if axis < 0 or has_constant_part:
            return None

        exponent = min(self.known[part].exponent for part in parts)
        tensors = []
        for part in parts:
            chain: list[ops.Op] = []
            if step.name == "stack":
                shape = part.shape[1:]
                chain.append(ops.Reshape((*shape[:axis], 1, *shape[axis:])))
            left_shift = self.known[part].exponent - exponent
            if left_shift:
                chain.append(ops.Rescale(left_shift=left_shift))
            tensors.append(self._apply(chain, self.known[part]).tensor)

        is_exact = all(self._is_exact_in(result, self.known[part]) for part in parts)
        fits_int32 = all(self.values[tensor].magnitude < 2**31 for tensor in tensors)
        if not (is_exact and fits_int32):
            return None
        return Output(self.add(ops.Concat(axis), tensors), exponent)

    def pad(self, step: Step) -> Output | None:
        amounts = list(step.argument(1, "pad"))  # before and after, for each axis from the last backwards
        rank = len(step.outputs[0].shape) - 1
        pads_with_zeros = step.argument(2, "mode", "constant") == "constant" and not step.argument(3, "value")
        crops = any(amount < 0 for amount in amounts)
        pads_batch_axis = len(amounts) > 2 * rank
        if not pads_with_zeros or crops or pads_batch_axis:
            return None
        amounts += [0] * (2 * rank - len(amounts))
        widths_backwards = list(zip(amounts[0::2], amounts[1::2]))
        return self._apply([ops.Pad(tuple(reversed(widths_backwards)))], self._operand(step))

    def max_pool(self, step: Step) -> Output | None:
        axes = len(step.outputs[0].shape) - 2
        if step.name != f"max_pool{axes}d":  # then torch takes the batch axis for the channels
            return None
        if any(per_axis(step.argument(3, "padding", 0), axes)):
            return None
        window = step.argument(1, "kernel_size")
        stride = step.argument(2, "stride") or window
        dilation = step.argument(4, "dilation", 1)
        op = ops.Pool("max", per_axis(window, axes), per_axis(stride, axes), per_axis(dilation, axes))

        source = self._operand(step)
        value = self.values[source.tensor]
        drops_partial_windows = op.infer(value).shape == step.outputs[0].shape[1:]  # ceil_mode may keep them
        return self._apply([op], source) if value.is_byte and drops_partial_windows else None

    def clamp(self, step: Step) -> Output | None:
        if step.name.startswith("relu"):
            minimum, maximum = 0, None
        else:
            minimum, maximum = step.argument(1, "min"), step.argument(2, "max")
        if not all(bound is None or _is_finite_number(bound) for bound in (minimum, maximum)):
            return None

        # Express the bounds in the graph's integers, and tighten them to what the operand can reach.
        source = self._operand(step)
        value = self.values[source.tensor]
        asked_low = value.low if minimum is None else minimum / 2**source.exponent
        asked_high = value.high if maximum is None else maximum / 2**source.exponent
        low = max(asked_low, min(value.low, asked_high))
        high = min(asked_high, max(value.high, asked_low))
        if low % 1 or high % 1 or low > high:
            return None
        if value.is_byte and not ops.Value((), int(low), int(high)).is_byte:
            return None
        return self._apply([ops.Clamp(int(low), int(high))], source)

    def copy(self, step: Step) -> Output | None:
        """A copy or a cast changes no value, provided that its dtype holds them all, which `lower` checks."""
        return self._operand(step) if isinstance(step.args[0], Ref) else None

    def rounding(self, step: Step) -> Output | None:
        """Rounding leaves whole numbers as they are."""
        source = self._operand(step)
        has_options = len(step.args) != 1 or bool(step.kwargs)
        return source if source.exponent >= 0 and not has_options else None


# By the name of the torch function. Calls that only move values need no rule: `movement.py` recognizes those.
_GLUE_RULES: dict[str, Callable[[_Lowering, Step], Output | None]] = {
    **dict.fromkeys(_JOINS, _Lowering.concat),
    **dict.fromkeys(movement.COPIES, _Lowering.copy),
    **dict.fromkeys(("max_pool1d", "max_pool2d"), _Lowering.max_pool),
    **dict.fromkeys(("relu", "clamp", "clip"), _Lowering.clamp),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), _Lowering.rounding),
    "pad": _Lowering.pad,
}


def _without_graph(trace: Trace, obstacle: Step | Escape, after_layers: Sequence[Step]) -> Lowered:
    """Past an obstacle, glue could not be lowered either. So only steps that do more than move values are the tail."""
    tail = [step for step in after_layers if movement.moves(step) is None and step.name not in ("cat", "stack")]

    def is_hosted(ref: Ref | None) -> bool:
        return ref is None or not set(tail).isdisjoint(trace.upstream([ref], through_layers=False))

    return Lowered(None, obstacle, tuple(tail), tuple(is_hosted(ref) for ref in trace.outputs))


def _tail_inputs(trace: Trace, ref: Ref | None, known: Mapping[Ref, Output]) -> list[Output]:
    """The graph's tensors from which the host computes `ref`."""
    host_steps = [step for step in trace.upstream([ref], stop=known) if step.outputs[0] not in known]
    operands = [operand for step in host_steps for operand in step.inputs]
    return [known[operand] for operand in operands if operand in known]


def _graph_outputs(trace: Trace, lowering: _Lowering) -> list[Output]:
    """The model's outputs. One that the host computes is replaced by the tensors that the host needs for it."""
    outputs: list[Output] = []
    for ref in trace.outputs:
        if ref is not None and lowering.resolve(ref):
            outputs.append(lowering.known[ref])
            continue
        for tail_input in _tail_inputs(trace, ref, lowering.known):
            if tail_input not in outputs:
                outputs.append(tail_input)
    return outputs


def lower(trace: Trace, operations: Operations) -> Lowered:
    """Lower every step that an output or a layer depends on."""
    lowering = _Lowering(trace, operations)
    layer_results = [step.outputs[0] for step in trace.layer_steps]
    on_chip = {*trace.feeding_layers, *trace.layer_steps}
    obstacles: list[Step | Escape] = [*trace.escapes]
    tail = []
    for step in trace.upstream([*trace.outputs, *layer_results]):
        if lowering.lower(step):
            continue
        if step in on_chip:
            obstacles.append(step)
        else:
            tail.append(step)
    if obstacles:
        return _without_graph(trace, obstacles[0], tail)

    graph = lowering.finish(_graph_outputs(trace, lowering))
    hosted = tuple(ref not in lowering.known for ref in trace.outputs)
    return Lowered(graph, None, tuple(tail), hosted)
