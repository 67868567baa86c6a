"""Whether a network is within its device's limits.

Each stage (a layer as the chip counts it) is checked in turn: its operations, its dimensions, and the data memory that
its tensors take. Then come the operations between the layers, and the totals of the whole network.

These limits are necessary, not sufficient. A network within them may still have no placement in memory, which only
the planner and the placement check can tell.
"""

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
_LESS_DATA = "Pool earlier, or use fewer channels or a smaller input."
_TOTAL_REMEDIES = {
    "layers": "Remove layers, or merge pooling and element-wise steps into convolutions.",
    "weight_bytes": "Use fewer weight bits, or fewer channels.",
    "bias_values": "Drop the bias of some layers.",
}


@dataclass(frozen=True)
class Violation:
    layer: str  # for a total, the one that takes it past the limit
    breach: Breach
    line: int | None = None  # of a description
    cause: str = ""  # in words, where the breach does not tell it


@dataclass
class Fit:
    totals: dict[str, int] = field(default_factory=dict)  # of layers, weight_bytes and bias_values
    violations: list[Violation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, layer: str, breaches: Iterable[Breach]) -> None:
        for breach in breaches:
            violation = Violation(layer, breach)
            if violation not in self.violations:
                self.violations.append(violation)


def weight_bytes(op: ops.Weighted) -> float:
    return op.weight.size * op.weight_bits / 8


def check(graph: Graph, device: Device, stages: Sequence[Stage], placed: bool = False) -> Fit:
    """With `placed`, the memories and the operations between the layers are left to the placement check."""
    fit = Fit()
    capacity = device.capacity
    stage_inputs = [tensor for stage in stages for tensor in stage.inputs(graph)]
    read_on_chip = {node.name for node in graph.needed_for(stage_inputs)}
    for position, stage in enumerate(stages):
        for node in stage.nodes:
            fit.add(stage.name, layer_limits.breaches(node.op, device, graph.operand(node).shape, stage.flattens))
        if capacity is None:
            continue
        if stage.flattens:
            fit.add(stage.name, _flatten_breaches(graph, stage, capacity))
        fit.add(stage.name, _dimension_breaches(graph, stage, device))
        if not placed:
            _check_input_memory(fit, graph, stage, position, capacity)
            fit.add(stage.name, _output_memory_breaches(graph, stage, read_on_chip, capacity))
    if not placed:
        _check_glue(fit, graph, device, stages)
    _check_totals(fit, stages, None if placed else capacity)

    for node in graph.nodes:
        if runs_in_software(node):
            fit.notes.append(f"{node.name}: runs in software, and is not counted.")
    if capacity is None:
        fit.notes.append(
            f"There is no capacity table for the {device.name}: its kernels, padding, strides and pooling "
            "are checked, but not the number of layers, the channels or the memory."
        )
    return fit


def _flatten_breaches(graph: Graph, stage: Stage, capacity: Capacity) -> Iterator[Breach]:
    shape = graph.values[unreshaped(graph, stage.nodes[-1].inputs[0])].shape
    pixels = math.prod(shape[1:])
    values = math.prod(shape)
    yield from at_most("flattened pixels", pixels, capacity.flatten_pixels, "Pool first.")
    yield from at_most("flattened values", values, capacity.flatten_values, "Pool first, or use fewer channels.")
    for node in stage.nodes:
        if isinstance(node.op, ops.Pool):
            window = sizes_text(node.op.window)
            yield Breach("pooling in a layer that flattens", window, limit="none", remedy="Pool in a layer of its own.")


def _dimension_breaches(graph: Graph, stage: Stage, device: Device) -> Iterator[Breach]:
    """The vectors of a linear layer are left out, as `layer_limits` has limits of their own for them."""
    is_linear = isinstance(stage.weighted, ops.Linear)
    for tensor in stage.inputs(graph):
        shape = graph.values[tensor].shape
        if len(shape) > 1 or not is_linear:
            yield from _shape_breaches("input", shape, device)
    if not is_linear:
        yield from _shape_breaches("output", stage.nodes[-1].value.shape, device)


def _shape_breaches(role: str, shape: Shape, device: Device) -> Iterator[Breach]:
    capacity = device.capacity
    assert capacity
    channels, *sizes = shape
    remedy = "Use fewer channels." + device.beyond_generator("channels")
    yield from at_most(f"{role} channels", channels, capacity.channels, remedy)
    yield from at_most(f"{role} rows or columns", max(sizes, default=1), capacity.side, "Use a smaller input.")


def _data_words(shape: Shape) -> int:
    """The words of one instance of data memory that a tensor takes: one for each pixel and pass."""
    passes = math.ceil(shape[0] / _PROCESSORS)
    return math.prod(shape[1:]) * passes


def _check_input_memory(fit: Fit, graph: Graph, stage: Stage, position: int, capacity: Capacity) -> None:
    """An input that is too large to be stored whole is only a note, if CHW or streaming can get around that."""
    streamable = capacity.streaming_layers
    size = capacity.tensor_words
    if stage.streams:
        remedy = f"Stream only the first {streamable} layers."
        fit.add(stage.name, at_most("place of a streaming layer", position + 1, streamable, remedy))
    for tensor in stage.inputs(graph):
        shape = graph.values[tensor].shape
        words = _data_words(shape)
        if words <= size:
            continue
        too_large = f"its input of {sizes_text(shape)} takes {words:,} words, and data memory holds {size:,}"
        if unreshaped(graph, tensor) in graph.inputs and words <= capacity.input_words:
            fit.notes.append(f"{stage.name}: {too_large}, so it needs data_format: CHW, or streaming.")
        elif position < streamable:
            lacking = ", which the description does not turn on" if stage.streams is False else ""
            fit.notes.append(f"{stage.name}: {too_large}, so it needs streaming{lacking}.")
        else:
            remedy = f"Only the first {streamable} layers can stream. {_LESS_DATA}"
            fit.add(stage.name, at_most(f"words of its {sizes_text(shape)} input", words, size, remedy))


def _output_memory_breaches(graph: Graph, stage: Stage, read_on_chip: set[str], capacity: Capacity) -> Iterator[Breach]:
    """A result that the host reads must be stored whole. Any other is checked as the input of its reader."""
    last = stage.nodes[-1]
    is_model_output = any(unreshaped(graph, output.tensor) == last.name for output in graph.outputs)
    if is_model_output or last.name not in read_on_chip:
        shape = last.value.shape
        what = f"words of its {sizes_text(shape)} output"
        yield from at_most(what, _data_words(shape), capacity.tensor_words, _LESS_DATA)


def _check_glue(fit: Fit, graph: Graph, device: Device, stages: Sequence[Stage]) -> None:
    """Check the operations between the layers. Each is reported under the name of a stage that it feeds."""
    first_reader: dict[str, str] = {}
    for stage in stages:
        for node in stage.nodes:
            for tensor in node.inputs:
                first_reader.setdefault(tensor, stage.name)

    for node in reversed(graph.mid_network_glue):
        reader = first_reader.get(node.name, node.name)
        for tensor in node.inputs:
            first_reader.setdefault(tensor, reader)
        op = node.op
        if isinstance(op, ops.Concat) and op.axis == 0:
            if device.capacity:
                fit.add(reader, _concatenation_breaches([graph.values[part].shape[0] for part in node.inputs]))
        elif not _is_done_by_the_chip(op):
            fit.notes.append(
                f"{reader}: its input goes through a {type(op).__name__.lower()} step that is no operation of the "
                "chip's. A description has to get the same effect from its layers or their placement."
            )


def _concatenation_breaches(part_channels: list[int]) -> Iterator[Breach]:
    if len(set(part_channels)) > 1:
        yield Breach(
            what="channels of concatenated parts",
            figure=" + ".join(map(str, part_channels)),
            limit="only equal ones",
            remedy="Give all parts one width: the generator needs that.",
        )


def _is_done_by_the_chip(op: ops.Op) -> bool:
    if isinstance(op, ops.Take):  # a mask or an offset selects a run of channels or rows
        return op.axis < 2 and op.as_slice is not None and op.as_slice.step == 1
    return isinstance(op, ops.Reshape | ops.Pool)


def _check_totals(fit: Fit, stages: Sequence[Stage], capacity: Capacity | None) -> None:
    """Fill in the totals. With a capacity, blame each that is too high on the layer that takes it past the limit."""
    limits = {}
    if capacity:
        limits = {"layers": capacity.layers, "weight_bytes": capacity.weight_bytes, "bias_values": capacity.bias_values}
    running: dict[str, float] = dict.fromkeys(_TOTAL_REMEDIES, 0)
    first_past_limit: dict[str, str] = {}
    counted_weights = set()
    for stage in stages:
        running["layers"] += 1
        op = stage.weighted
        if op and stage.weights not in counted_weights:
            counted_weights.add(stage.weights)
            running["weight_bytes"] += weight_bytes(op)
            running["bias_values"] += 0 if op.bias is None else len(op.bias)
        for total, limit in limits.items():
            if running[total] > limit:
                first_past_limit.setdefault(total, stage.name)

    fit.totals = {total: math.ceil(figure) for total, figure in running.items()}
    for total, layer in first_past_limit.items():
        what = f"{total.replace('_', ' ')} in all (past the limit from this layer on)"
        fit.add(layer, [Breach(what, fit.totals[total], limits[total], _TOTAL_REMEDIES[total])])
