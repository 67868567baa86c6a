"""From a trace to a graph."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from bittrue.files import UnsupportedError
from bittrue.files.values import LOWEST
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Output
from bittrue.layers.arithmetic.parameters import per_axis
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture import movement
from bittrue.layers.capture.buffers import BLANKS, Buffer
from bittrue.layers.capture.tracing import Escape, Ref, Step, Trace, leaves

Operations = Callable[[ChipLayer], Mapping[str, ops.Op]]


@dataclass(frozen=True)
class Lowered:
    """The graph, which stops before any host tail; or None, and the step that it cannot express."""

    graph: Graph | None
    obstacle: Step | Escape | None
    tail: tuple[Step, ...]
    hosted: tuple[bool, ...]  # for each of the module's outputs, whether the host computes it


class _Lowering(GraphBuilder):
    def __init__(self, trace: Trace, operations: Operations) -> None:
        super().__init__([ops.Value(ref.shape[1:]) for ref in trace.inputs])
        self.operations = operations
        # Glue is applied to the chip's integers, and a final scale is carried along to the outputs.
        self.known = {ref: Output(name) for ref, name in zip(trace.inputs, self.values)}
        self.buffers: dict[Ref, Buffer] = {}  # these become nodes only once something reads them
        self.batch = trace.inputs[0].shape[0]

    def chain(self, chain: Iterable[ops.Op], source: Output) -> Output:
        for op in chain:
            source = Output(self.add(op, [source.tensor]), source.exponent)
        return source

    def resolve(self, ref: Ref | None) -> bool:
        """Whether the tensor is in the graph, after gathering it there if it is a buffer."""
        buffer = self.buffers.get(ref) if ref and ref not in self.known else None
        if ref and buffer and len({self.known[part].exponent for part in buffer.parts}) == 1:
            flat = [self.chain([ops.Reshape((math.prod(x.shape[1:]),))], self.known[x]) for x in buffer.parts]
            joined = self.add(ops.Concat(0), [x.tensor for x in flat]) if len(flat) > 1 else flat[0].tensor
            (size,), gaps = self.values[joined].shape, int((buffer.sources < 0).any())
            gather = movement.recognize(buffer.sources % (size + gaps), (size + gaps,))
            self.known[ref] = self.chain([*[ops.Pad(((0, 1),))] * gaps, *gather], Output(joined, flat[0].exponent))
        return ref in self.known

    def holds(self, ref: Ref, result: Output) -> bool:
        """Whether the type of the model's tensor holds every value that the graph's can have."""
        fits = self.values[result.tensor].magnitude <= ops.FLOAT32_EXACT
        return ref.dtype is torch.float64 or (ref.dtype is torch.float32 and fits)

    def filled(self, step: Step) -> Buffer | None:
        """What a step that makes a blank tensor, or assigns to part of one, leaves in it."""
        shape = step.outputs[0].shape
        if shape[:1] != (self.batch,):
            return None
        if step.name in BLANKS:
            return Buffer.blank(shape)
        target, index, part = step.args
        if not isinstance(part, Ref) or any(isinstance(leaf, Ref) for leaf in leaves(index)):
            return None
        if isinstance(target, Ref):
            before = self.buffers.get(target) or (Buffer.holding(target) if target in self.known else None)
        else:
            before = None if target.any() else Buffer.blank(shape)
        fits = self.resolve(part) and self.holds(step.outputs[0], self.known[part])
        return before.assigned(step) if before and fits else None

    def lower(self, step: Step) -> bool:
        if step.layer is None and (step.name in BLANKS or step.name == "__setitem__"):
            if buffer := self.filled(step):
                self.buffers[step.outputs[0]] = buffer
            return buffer is not None
        if not all(map(self.resolve, step.inputs)):
            return False
        results: Sequence[Output] | None
        if step.layer is not None:
            results = self.layer(step, step.layer)
        elif (chains := movement.moves(step)) is not None:
            results = [self.chain(chain, self.known[step.inputs[0]]) for chain in chains]
        else:
            rule = _RULES.get(step.name.strip("_"))
            result = rule(self, step) if rule else None
            results = [result] if result else None
        if results and step.name not in _JOINS and not all(map(self.holds, step.outputs, results)):
            return False
        self.known.update(zip(step.outputs, results or ()))
        return results is not None

    def layer(self, step: Step, layer: ChipLayer) -> list[Output] | None:
        if len(step.inputs) != len(step.args) or any(ref.shape[0] != self.batch for ref in step.inputs):
            return None
        tensors = [self.known[ref].tensor for ref in step.inputs]
        limit = getattr(layer, "input_magnitude", -LOWEST)
        if not all(-limit <= self.values[x].low and self.values[x].high < limit for x in tensors):
            raise UnsupportedError(
                f"{step.name}: its input can be wider than 8 bits. Only a network's last layers can have wide=True."
            )
        exponent = int(layer.exponent)
        return [Output(self.add_layer(step.name, self.operations(layer), tensors, exponent), exponent)]

    def concat(self, step: Step) -> Output | None:
        parts, rank = step.argument(0, "tensors"), len(step.outputs[0].shape)
        axis = step.argument(1, "dim", step.kwargs.get("axis", 0)) % rank - 1
        if axis < 0 or len(parts) != len(step.inputs):
            return None
        exponent = min(self.known[ref].exponent for ref in parts)
        tensors = []
        for ref in parts:
            chain: list[ops.Op] = []
            if step.name == "stack":
                chain.append(ops.Reshape((*ref.shape[1 : axis + 1], 1, *ref.shape[axis + 1 :])))
            if extra := self.known[ref].exponent - exponent:
                chain.append(ops.Rescale(left_shift=extra))
            tensors.append(self.chain(chain, self.known[ref]).tensor)
        fits = all(self.holds(step.outputs[0], self.known[ref]) for ref in parts)
        if not fits or any(self.values[tensor].magnitude >= 2**31 for tensor in tensors):
            return None
        return Output(self.add(ops.Concat(axis), tensors), exponent)

    def pad(self, step: Step) -> Output | None:
        amounts, rank = list(step.argument(1, "pad")), len(step.outputs[0].shape) - 1
        zeros = step.argument(2, "mode", "constant") == "constant" and not step.argument(3, "value")
        if not zeros or min(amounts, default=0) < 0 or len(amounts) > 2 * rank:
            return None
        amounts += [0] * (2 * rank - len(amounts))
        return self.chain([ops.Pad(tuple(zip(amounts[-2::-2], amounts[::-2])))], self.known[step.inputs[0]])

    def max_pool(self, step: Step) -> Output | None:
        source, axes = self.known[step.inputs[0]], len(step.outputs[0].shape) - 2
        if step.name != f"max_pool{axes}d" or any(per_axis(step.argument(3, "padding", 0), axes)):
            return None
        window = step.argument(1, "kernel_size")
        sizes = (window, step.argument(2, "stride") or window, step.argument(4, "dilation", 1))
        size, stride, dilation = (per_axis(each, axes) for each in sizes)
        op, value = ops.Pool("max", size, stride, dilation), self.values[source.tensor]
        drops_partial_windows = op.infer(value).shape == step.outputs[0].shape[1:]
        return self.chain([op], source) if value.is_byte and drops_partial_windows else None

    def clip(self, step: Step) -> Output | None:
        source = self.known[step.inputs[0]]
        value = self.values[source.tensor]
        ends = (0, None) if step.name.startswith("relu") else (step.argument(1, "min"), step.argument(2, "max"))
        if not all(end is None or (isinstance(end, int | float) and math.isfinite(end)) for end in ends):
            return None
        low, high = (
            own if end is None else end / 2**source.exponent for end, own in zip(ends, (value.low, value.high))
        )
        low, high = max(low, min(value.low, high)), min(high, max(value.high, low))
        if low % 1 or high % 1 or low > high or (value.is_byte and not ops.Value((), int(low), int(high)).is_byte):
            return None
        return self.chain([ops.Clamp(int(low), int(high))], source)

    def cast(self, step: Step) -> Output | None:
        return self.known[step.inputs[0]] if isinstance(step.args[0], Ref) else None

    def rounding(self, step: Step) -> Output | None:
        source = self.known[step.inputs[0]]
        return source if source.exponent >= 0 and len(step.args) == 1 and not step.kwargs else None


_JOINS = ("cat", "concat", "concatenate", "stack")
_RULES: dict[str, Callable[[_Lowering, Step], Output | None]] = {
    **dict.fromkeys(_JOINS, _Lowering.concat),
    **dict.fromkeys(movement.COPIES, _Lowering.cast),
    **dict.fromkeys(("max_pool1d", "max_pool2d"), _Lowering.max_pool),
    **dict.fromkeys(("relu", "clamp", "clip"), _Lowering.clip),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), _Lowering.rounding),
    "pad": _Lowering.pad,
}


def lower(trace: Trace, operations: Operations) -> Lowered:
    lowering = _Lowering(trace, operations)
    live = trace.upstream([*trace.outputs, *(step.outputs[0] for step in trace.layer_steps)])
    foreign = [step for step in live if not lowering.lower(step)]
    on_chip = {*trace.feeding_layers, *trace.layer_steps}
    obstacle = trace.escapes[0] if trace.escapes else next((step for step in foreign if step in on_chip), None)
    tail = tuple(step for step in foreign if step not in on_chip)
    if obstacle:
        # With glue of unknown meaning, whatever follows a layer and is no mere movement counts as the host's.
        computed = [step for step in tail if movement.moves(step) is None and step.name not in ("cat", "stack")]
        hosted = [
            ref is None or bool({*trace.upstream([ref], through_layers=False)} & {*computed}) for ref in trace.outputs
        ]
        return Lowered(None, obstacle, tuple(computed), tuple(hosted))

    outputs: list[Output] = []
    for ref in trace.outputs:
        if ref and lowering.resolve(ref):
            outputs.append(lowering.known[ref])
        else:
            outputs += [x for x in _frontier(trace, ref, lowering.known) if x not in outputs]
    return Lowered(lowering.finish(outputs), None, tail, tuple(ref not in lowering.known for ref in trace.outputs))


def _frontier(trace: Trace, ref: Ref | None, known: Mapping[Ref, Output]) -> list[Output]:
    """The chip's results that the host computes `ref` from."""
    hosted = [x for x in trace.upstream([ref], stop=known) if x.outputs[0] not in known]
    return list(dict.fromkeys(known[x] for step in hosted for x in step.inputs if x in known))
