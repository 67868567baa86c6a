"""Cutting a graph into the chip's layers. A step waits, as a `Reading`, for a layer that can take it in."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from bittrue.exporter.description.entries import Entry, NoFitError, Reading, fold_of, image, is_1d, passes, width
from bittrue.files.values import HIGHEST, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, input_name
from bittrue.targets.max7800x.devices import Device
from bittrue.targets.max7800x.stages import runs_in_software

_GLUE = {
    ops.Transpose: "a transposition",
    ops.Take: "a reversal, upsampling, or a slice other than of rows that leaves out the last",
    ops.Concat: "a concatenation along rows or columns",
    ops.Pad: "padding outside a convolution",
    ops.Clamp: "a clamp",
}


@dataclass(frozen=True)
class Cut:
    source: Entry  # the input
    entries: list[Entry]
    host_steps: list[str]  # what the model does with the chip's outputs


def _is_relu(graph: Graph, node: Node) -> bool:
    op, x = node.op, graph.operand(node)
    return isinstance(op, ops.Clamp) and x.is_byte and op.low == 0 and op.high >= min(x.high, HIGHEST)


def _chip_outputs(graph: Graph) -> tuple[list[str], list[str]]:
    """The last tensors that the chip can make, and the glue after them."""
    pending, found, left = {output.tensor for output in graph.outputs}, [], []
    feeding = {node.name for node in graph.mid_network_glue}
    for node in reversed(graph.nodes):
        if node.name not in pending:
            continue
        is_copy = isinstance(node.op, ops.Reshape)
        source = next((x for x in reversed(graph.needed_for([node.name])) if not isinstance(x.op, ops.Reshape)), None)
        before = [x.op for x in graph.needed_for(node.inputs) if x.name not in feeding and x.layer is None]
        rectifies = _is_relu(graph, node) and all(isinstance(op, ops.Reshape | ops.Pool) for op in before)
        if (node.layer and not (is_copy and source)) or isinstance(node.op, ops.Pool) or rectifies:
            found.append(node.name)
        else:
            pending.update(node.inputs)
            joins = "joining them" if isinstance(node.op, ops.Concat) else _GLUE.get(type(node.op))
            left += [joins] if joins else []
    return found[::-1], list(dict.fromkeys(left[::-1]))


def _loaded_shape(graph: Graph) -> Shape:
    """A reshape that the model begins with is done by saving the input that way."""
    tensor = input_name(0)
    shape = graph.values[tensor].shape
    while len(readers := graph.readers(tensor)) == 1 and isinstance(readers[0].op, ops.Reshape):
        tensor = readers[0].name
    last = graph.values[tensor].shape
    if any(isinstance(reader.op, ops.Linear) for reader in readers):
        last = (math.prod(last),) if math.prod(last) <= 1024 else shape
    return image(last if len(last) <= 3 else shape)


class _Cutter:
    def __init__(self, graph: Graph, device: Device, weights_of: Callable[[Node], Hashable]) -> None:
        capacity = device.capacity
        assert capacity
        self._graph, self._weights_of, self._newer = graph, weights_of, capacity.memory.second_generation
        shape = _loaded_shape(graph)
        self.source, self.entries = Entry("input", Reading((), shape), shape), list[Entry]()
        self._readings = {input_name(0): self.source.whole}
        self._stored: dict[Reading, Entry] = {}
        self._names: dict[Reading, str] = {}

    def _add(self, name: str, reading: Reading, shape: Shape) -> Entry:
        self.entries.append(entry := Entry(name, reading, shape))
        return entry

    def _too_deep(self, reading: Reading) -> bool:
        """Whether its element-wise step must stand alone."""
        return not self._newer and bool(reading.eltwise) and 1 < passes(reading.shape[0]) > 4 // reading.operands

    def store(self, reading: Reading) -> Entry:
        """The result in memory, by a layer of its own if need be."""
        if reading.is_plain:
            return reading.sources[0]
        if reading not in self._stored:
            entry = self._stored[reading] = self._add(self._names.get(reading, "copy"), reading, reading.result)
            pools = reading.pool and reading.pool.area > 1 and entry.shape[1:] != (1, 1)
            if pools and not self._newer and entry.shape[0] > 64:
                entry.make_identity("a passthrough layer cannot pool more than 64 channels")
            elif reading.has_holes:
                entry.make_identity("a passthrough layer cannot close the gaps between these parts")
        return self._stored[reading]

    def _of(self, tensor: str) -> Reading:
        reading = self._readings[tensor]
        return self._stored[reading].whole if reading in self._stored else reading

    def _viewed(self, node: Node) -> Reading:
        """The node's operand, in the shape that the node sees."""
        reading, shape = self._of(node.inputs[0]), image(self._graph.operand(node).shape)
        if shape == reading.result:
            return reading
        if len(shape) > 3 or shape[0] != reading.result[0]:
            cause = f"its input is reshaped from {reading.result} to {shape}, which moves values between channels."
            raise NoFitError(_name(node), cause, "Keep the number of channels in that reshape, and train again.")
        return replace(self._later(self.store(reading)), shape=shape, is_reshaped=True)

    def _later(self, entry: Entry) -> Reading:
        """The first layer cannot reshape or crop."""
        if entry.is_input and not self.entries:
            entry = self._add("input_copy", entry.whole, entry.shape)
            entry.reason = "a copy, as the first layer must read the input as it is loaded"
        return entry.whole

    def _pooled(self, node: Node, op: ops.Pool) -> Reading:
        reading, stride = self._viewed(node), max(op.stride)
        pool = replace(op, window=(*op.window, 1)[:2], stride=(stride, stride), dilation=(max(op.dilation),) * 2)
        if pool.area == stride == 1:
            return reading
        if pool.infer(ops.Value(reading.result)).shape != image(node.value.shape):
            cause = f"it takes steps of {op.stride}, and the chip takes the same on both axes."
            raise NoFitError(self._reader(node), cause, "Use one stride, and train again.")
        if pool.dilation != (1, 1) and pool.window != (2, 2):
            cause = "the generator gets dilated pooling wrong for windows other than 2x2."
            raise NoFitError(_name(node), cause, "Pool without dilation, and train again.")
        if reading.pool or self._too_deep(reading) or (reading.eltwise and (reading.operands > 2 or pool.area == 1)):
            reading = self.store(reading).whole
        return replace(reading, pool=pool, pool_first=not reading.eltwise)

    def _joined(self, node: Node) -> Reading:
        readings, kind = [self._of(x) for x in node.inputs], getattr(node.op, "kind", None)
        first, sources = readings[0], tuple(x.sources[0] for x in readings)
        if (
            kind
            and first.pool
            and all(x == replace(x.sources[0].whole, pool=first.pool) and x.shape == first.shape for x in readings)
        ):
            fused = Reading(sources, first.shape, kind, pool=first.pool)
            alone = all(self._uses(self._graph.by_name[x].inputs[0]) == self._uses(x) == 1 for x in node.inputs)
            if alone and not self._too_deep(fused):
                return fused
        parts = [
            part
            for x in readings
            for part in (x.sources if not kind and x == Reading(x.sources, x.shape) else [self.store(x)])
        ]
        if len({part.shape[0] for part in parts}) > 1 and not kind and len({x.result for x in readings}) == 1:
            parts = [self.store(x) for x in readings]
        if len({part.shape for part in parts}) > 1:
            shape = image(self._graph.operand(node).shape)
            if any(part.shape[0] != parts[0].shape[0] for part in parts) or shape[0] != parts[0].shape[0]:
                shapes = " and ".join(str(part.shape) for part in parts)
                cause = f"it joins tensors of shapes {shapes}, and the generator takes only equal ones."
                raise NoFitError(self._reader(node), cause, "Give the parts one width, and train again.")
            parts = [
                x if x.shape == shape else self.store(replace(self._later(x), shape=shape, is_reshaped=True))
                for x in parts
            ]
        channels, *sizes = parts[0].shape
        return Reading(tuple(parts), (channels * (1 if kind else len(parts)), *sizes), kind)

    def _cropped(self, node: Node, op: ops.Take) -> Reading | None:
        rows = self._graph.operand(node).shape[op.axis]
        if op.axis != 1 or not op.as_slice or op.as_slice.step != 1 or op.indices[-1] == rows - 1:
            return None
        whole = self._later(self.store(self._viewed(node)))
        crop = op.indices[0], rows - 1 - op.indices[-1]
        return replace(whole, shape=image(node.value.shape), crop=crop, is_reshaped=True)

    def _takes_in(self, reading: Reading, op: ops.Weighted) -> bool:
        if reading.eltwise and (is_1d(op) or isinstance(op, ops.Linear) or self._too_deep(reading)):
            return False
        if (reading.eltwise and self._newer and op.offsets.any()) or (
            reading.has_holes and getattr(op, "groups", 1) > 1
        ):
            return False
        if (pool := reading.pool) is None:
            return True
        if is_1d(op):  # where the generator neither rounds nor dilates
            return not (fold_of(op) or pool.rounding or pool.dilation != (1, 1)) and reading.shape[2] == 1
        return reading.result[1:] == (1, 1) if isinstance(op, ops.Linear) else not isinstance(op, ops.ConvTranspose)

    def _weighted(self, node: Node, op: ops.Weighted) -> Reading:
        if runs_in_software(node):
            raise NoFitError(_name(node), "it runs in software, not on the chip.", "Use ai8x.Linear, and train again.")
        if isinstance(op, ops.Conv) and len({size for pair in op.padding for size in pair}) > 1:
            cause = f"its padding is {op.padding}, and the chip pads all sides alike."
            raise NoFitError(_name(node), cause, "Pad evenly, and train again.")
        reading = self._of(node.inputs[0]) if isinstance(op, ops.Linear) else self._viewed(node)
        reading = reading if self._takes_in(reading, op) else self.store(reading).whole
        shape = (len(op.weight), 1, 1) if isinstance(op, ops.Linear) else image(node.value.shape)
        entry = self._add(_name(node), reading, shape)
        entry.op, entry.weights, channels = op, self._weights_of(node), reading.shape[0]
        if entry.flattens and channels != (whole := passes(channels) * width(channels)):
            cause = f"it flattens {channels} channels, and the chip flattens only whole passes."
            raise NoFitError(entry.name, cause, f"Give the layer before it {whole} channels, or pool to 1x1.")
        return entry.whole

    def _rectified(self, node: Node) -> Reading:
        reading = self._of(node.inputs[0])
        reading = self.store(reading).whole if self._too_deep(reading) else reading
        entry = self._add(f"{self._names.get(reading) or reading.sources[0].name}_relu", reading, reading.result)
        entry.make_identity("only a convolution has a ReLU", activation=True)
        return entry.whole

    def _uses(self, tensor: str) -> int:
        readers = self._graph.readers(tensor)
        own = sum(output.tensor == tensor for output in self._graph.outputs)
        return own + sum(self._uses(x.name) if isinstance(x.op, ops.Reshape) else 1 for x in readers)

    def _reader(self, node: Node) -> str:
        """The first layer that the glue feeds, which a user knows by name."""
        while node.layer is None and (readers := self._graph.readers(node.name)):
            node = readers[0]
        return _name(node)

    def _step(self, node: Node) -> Reading | None:
        op = node.op
        if isinstance(op, ops.Reshape) or (isinstance(op, ops.Concat) and len(node.inputs) == 1):
            return self._readings[node.inputs[0]]
        for wide in (x for tensor in node.inputs for x in self._readings[tensor].sources if x.is_wide):
            cause = f"it reads {wide.name}, whose output is 32 bits wide, and layers read only 8."
            raise NoFitError(self._reader(node), cause, "Make that layer narrow, and train again.")
        if isinstance(op, ops.Weighted):
            return self._weighted(node, op)
        if isinstance(op, ops.Pool):
            return self._pooled(node, op)
        if isinstance(op, ops.Elementwise) or op == ops.Concat(0):
            return self._joined(node)
        if isinstance(op, ops.Take):
            return self._cropped(node, op)
        return self._rectified(node) if _is_relu(self._graph, node) else None

    def visit(self, node: Node) -> None:
        if (reading := self._step(node)) is None:
            glue = _GLUE.get(type(node.op), "a change of scale")
            cause = f"its input goes through {glue}, for which the chip has no operation."
            raise NoFitError(
                self._reader(node), cause, "Remove that step, or move it before the input or after the outputs."
            )
        self._readings[node.name] = reading
        if (node.layer or isinstance(node.op, ops.Pool)) and not reading.is_plain:
            self._names.setdefault(reading, node.name)
        if reading.eltwise and self._uses(node.name) > 1:  # or else each reader would keep all operands alive
            self.store(reading)

    def put_out(self, tensor: str) -> None:
        entry = self.store(self._readings[tensor])
        if entry.is_input:
            entry = self._add(_name(self._graph.by_name[tensor]), entry.whole, entry.shape)
        layers = [node for node in self._graph.needed_for([tensor]) if node.layer]
        entry.is_output, entry.exponent = True, layers[-1].exponent if layers else 0


def _name(node: Node) -> str:
    return node.layer or node.name.lstrip("/")


def cut(graph: Graph, device: Device, weights_of: Callable[[Node], Hashable]) -> Cut:
    outputs, host_steps = _chip_outputs(graph)
    if not outputs:
        raise NoFitError("the model", "it has no layer for the chip to run.", "Build it from ai8x layers.")
    used = replace(graph, nodes=tuple(graph.needed_for(output.tensor for output in graph.outputs)))
    cutter = _Cutter(used, device, weights_of)
    for node in graph.needed_for(outputs):
        cutter.visit(node)
        if node.name in outputs:
            cutter.put_out(node.name)
    return Cut(cutter.source, cutter.entries, host_steps)
