"""Whether a network fits its device. The limits are necessary, not sufficient: placement is not checked."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bittrue.files import sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.targets.max7800x import layer_limits
from bittrue.targets.max7800x.devices import Capacity, Device
from bittrue.targets.max7800x.layer_limits import Breach, at_most
from bittrue.targets.max7800x.stages import Stage, runs_in_software, unreshaped

_PROCESSORS = 64
_SMALLER = "Pool earlier, or use fewer channels or a smaller input."
_TOTALS = {
    "layers": ("layers", "Remove layers, or merge pooling and element-wise steps into convolutions."),
    "weight_bytes": ("weight bytes", "Use fewer weight bits, or fewer channels."),
    "bias_values": ("bias values", "Drop the bias of some layers."),
}


@dataclass(frozen=True)
class Violation:
    layer: str  # for a total, the one that takes it past the limit
    breach: Breach
    line: int | None = None  # of a description
    cause: str = ""  # in words, where the breach does not tell it


@dataclass
class Fit:
    totals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_TOTALS, 0))
    violations: list[Violation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, layer: str, breaches: Iterable[Breach]) -> None:
        for violation in (Violation(layer, breach) for breach in breaches):
            if violation not in self.violations:
                self.violations.append(violation)


def words(shape: Shape) -> int:
    """Of one processor's data memory."""
    return math.prod(shape[1:]) * -(-shape[0] // _PROCESSORS)


def weight_bytes(op: ops.Weighted) -> float:
    return op.weight.size * op.weight_bits / 8


def _dimensions(side: str, shape: Shape, device: Device) -> Iterator[Breach]:
    capacity = device.capacity
    assert capacity
    remedy = "Use fewer channels." + device.beyond_generator("channels")
    yield from at_most(f"{side} channels", shape[0], capacity.channels, remedy)
    yield from at_most(f"{side} rows or columns", max(shape[1:], default=1), capacity.side, "Use a smaller input.")


def _check_totals(fit: Fit, stages: Sequence[Stage], capacity: Capacity | None) -> None:
    running: dict[str, float] = dict.fromkeys(_TOTALS, 0)
    tipping: dict[str, str] = {}
    counted = set()
    for stage in stages:
        running["layers"] += 1
        if (op := stage.weighted) and stage.weights not in counted:
            counted.add(stage.weights)
            running["weight_bytes"] += weight_bytes(op)
            running["bias_values"] += 0 if op.bias is None else len(op.bias)
        for total in (total for total in _TOTALS if capacity and running[total] > getattr(capacity, total)):
            tipping.setdefault(total, stage.name)
    fit.totals = {total: math.ceil(figure) for total, figure in running.items()}
    for total, layer in tipping.items():
        what, remedy = _TOTALS[total]
        what = f"{what} in all (past the limit from this layer on)"
        fit.add(layer, at_most(what, fit.totals[total], getattr(capacity, total), remedy))


def _check_memory(fit: Fit, graph: Graph, stage: Stage, position: int, capacity: Capacity) -> None:
    """A layer's input may be streamed if the layer is among the first."""
    first, most = capacity.streaming_layers, capacity.tensor_words
    if stage.streams:
        remedy = f"Stream only the first {first} layers."
        fit.add(stage.name, at_most("place of a streaming layer", position + 1, first, remedy))
    for tensor in stage.inputs(graph):
        shape = graph.values[tensor].shape
        if words(shape) <= most:
            continue
        size = f"its input of {sizes_text(shape)} takes {words(shape):,} words, and data memory holds {most:,}"
        if unreshaped(graph, tensor) in graph.inputs and words(shape) <= capacity.input_words:
            fit.notes.append(f"{stage.name}: {size}, so it needs data_format: CHW, or streaming.")
        elif position < first:
            lacking = ", which the description does not turn on" if stage.streams is False else ""
            fit.notes.append(f"{stage.name}: {size}, so it needs streaming{lacking}.")
        else:
            remedy = f"Only the first {first} layers can stream. {_SMALLER}"
            fit.add(stage.name, at_most(f"words of its {sizes_text(shape)} input", words(shape), most, remedy))


def _flattening(graph: Graph, stage: Stage, capacity: Capacity) -> Iterator[Breach]:
    shape = graph.values[unreshaped(graph, stage.nodes[-1].inputs[0])].shape
    yield from at_most("flattened pixels", math.prod(shape[1:]), capacity.flatten_pixels, "Pool first.")
    yield from at_most(
        "flattened values", math.prod(shape), capacity.flatten_values, "Pool first, or use fewer channels."
    )
    for op in (node.op for node in stage.nodes if isinstance(node.op, ops.Pool)):
        yield Breach("pooling in a layer that flattens", sizes_text(op.window), "none", "Pool in a layer of its own.")


def _check_glue(fit: Fit, graph: Graph, device: Device, stages: Sequence[Stage]) -> None:
    readers = {x: stage.name for stage in reversed(stages) for node in stage.nodes for x in node.inputs}
    for node in reversed(graph.mid_network_glue):
        reader = readers.get(node.name, node.name)
        readers |= {x: reader for x in node.inputs if x not in readers}
        if isinstance(op := node.op, ops.Concat) and op.axis == 0:
            parts = [graph.values[part].shape[0] for part in node.inputs]
            if device.capacity and len(set(parts)) > 1:
                what, remedy = "channels of concatenated parts", "Give all parts one width: the generator needs that."
                fit.add(reader, [Breach(what, " + ".join(map(str, parts)), "only equal ones", remedy)])
        elif not isinstance(op, ops.Reshape | ops.Pool) and not (isinstance(op, ops.Take) and _is_a_run(op)):
            fit.notes.append(
                f"{reader}: its input goes through a {type(op).__name__.lower()} step that is no operation of the "
                "chip's. A description has to get the same effect from its layers or their placement."
            )


def _is_a_run(op: ops.Take) -> bool:
    """Of channels or rows, which an offset selects."""
    return op.axis < 2 and op.as_slice is not None and op.as_slice.step == 1


def check(graph: Graph, device: Device, stages: Sequence[Stage], placed: bool = False) -> Fit:
    """With `placed`, the memories and the glue are left to the placement check."""
    fit, capacity = Fit(), device.capacity
    read = {node.name for node in graph.needed_for(x for stage in stages for x in stage.inputs(graph))}
    for position, stage in enumerate(stages):
        for node in stage.nodes:
            fit.add(stage.name, layer_limits.breaches(node.op, device, graph.operand(node).shape, stage.flattens))
        if capacity is None:
            continue
        if stage.flattens:
            fit.add(stage.name, _flattening(graph, stage, capacity))
        for shape in (graph.values[tensor].shape for tensor in stage.inputs(graph)):
            if len(shape) > 1 or not isinstance(stage.weighted, ops.Linear):  # which has a limit of its own
                fit.add(stage.name, _dimensions("input", shape, device))
        last = stage.nodes[-1]
        if not isinstance(last.op, ops.Linear):
            fit.add(stage.name, _dimensions("output", last.value.shape, device))
        if placed:
            continue
        _check_memory(fit, graph, stage, position, capacity)
        if last.name not in read or any(unreshaped(graph, x.tensor) == last.name for x in graph.outputs):
            what = f"words of its {sizes_text(last.value.shape)} output"
            fit.add(stage.name, at_most(what, words(last.value.shape), capacity.tensor_words, _SMALLER))
    if not placed:
        _check_glue(fit, graph, device, stages)
    _check_totals(fit, stages, None if placed else capacity)
    fit.notes += [f"{x.name}: runs in software, and is not counted." for x in graph.nodes if runs_in_software(x)]
    if capacity is None:
        fit.notes.append(
            f"There is no capacity table for the {device.name}: its kernels, padding, strides and pooling "
            "are checked, but not the number of layers, the channels or the memory."
        )
    return fit
