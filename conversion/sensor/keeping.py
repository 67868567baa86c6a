"""Rewrites the float graph so that an input's integers are its sensor's: `pixel - 128` for a camera.

The input becomes a `SensorInput`, whose values are those integers times one step. What the layers had read is
`gain * value + offset`, with a gain and an offset for each channel, and this *correction* is pushed through glue and
pooling into the first layers' weights and biases.

A layer that pads must not see the offset in its padding. It gets a further input channel that is constant, and whose
weights add the offset: that channel is padded with zeros like the others. Where a reader can take neither form, the
correction becomes a layer of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion import calibration
from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.channels import per_channel
from bittrue.conversion.float_graph.graph import FloatGraph, FloatOutput
from bittrue.conversion.float_graph.nodes import Affine, Glue, Input, Node, Pooling, QdqPair, Weighted
from bittrue.conversion.sensor.finding import FoundSensor
from bittrue.files import MismatchError
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.encoding import InputEncoding
from bittrue.graph.encoding.ports import along_channels
from bittrue.precision.noise import relative_noise

NEGLIGIBLE_STEPS = 2e-3  # an offset below this comes from rounding to float32
_CHECKED_INPUTS = 4
_MOST_NOISE = 1e-6  # the relative power by which an exact rewrite may move the outputs in float32
_WAY_BACK = "--sensor none avoids that"

# What is done where keeping the integers costs a layer. The later ones are for a network that then does not fit.
Approach = Literal["add the layer", "pad in encode", "give the integers up"]


@dataclass(eq=False, kw_only=True)
class SensorInput(Input):
    """An input whose values are `(integer - zero_point) * step`, for the integers that its `encoding` gives."""

    encoding: InputEncoding
    step: float
    replaced: Sequence[Node]  # the input that it stands for, and any moves of that which `encode` makes

    def compute(self, *operands: Tensor) -> Tensor:
        (batch,) = operands
        for node in self.replaced:
            batch = node.compute(batch)
        return batch * self.gain + self.offset


class Correction(NamedTuple):
    """A reader is to get `gain * value + offset`. Both have the shape of the value, and are float64."""

    gain: Tensor
    offset: Tensor

    @property
    def is_identity(self) -> bool:
        return bool(torch.allclose(self.gain, torch.ones_like(self.gain), rtol=1e-6, atol=0) and not self.offset.any())

    def moved_by(self, node: Node) -> "Correction":
        return Correction(node.compute(self.gain[None])[0], node.compute(self.offset[None])[0])

    def by_channel(self, axis: int) -> tuple[Tensor, Tensor] | None:
        gains = per_channel(self.gain, axis)
        offsets = per_channel(self.offset, axis)
        return None if gains is None or offsets is None else (gains, offsets)


def float_shape_of(node: Input) -> Shape:
    return tuple(node.shape[axis] for axis in transposes.inverse(node.order)) if node.order else node.shape


def integers_to_values(node: Input, found: FoundSensor) -> Correction:
    """The input's values, from the integers `reading - 128`, or `reading` for a sensor of int8."""
    sensor = found.sensor
    shape = float_shape_of(node)
    middle = 128 if sensor.dtype == "uint8" else 0
    scale = along_channels(sensor.scale, len(shape), found.axis)
    offset = along_channels(sensor.offset, len(shape), found.axis) + middle * scale
    scales, offsets = (torch.from_numpy(numbers).expand(shape) for numbers in (scale, offset))
    if node.order:
        scales = scales.permute(node.order)
        offsets = offsets.permute(node.order)
    return Correction(scales * node.gain, offsets * node.gain + node.offset)


def _without_negligible_offset(correction: Correction, step: float) -> Correction:
    is_negligible = (correction.offset / (correction.gain * step)).abs() < NEGLIGIBLE_STEPS
    return Correction(correction.gain, correction.offset.masked_fill(is_negligible, 0))


class IntegerKeeper(ABC):
    """Keeps the integers of one input. A subclass has what is particular to a family of targets."""

    # Whether the target can give any reader the input's integers, if they need no correction
    passes_integers_on: bool

    def __init__(
        self, graph: FloatGraph, node: Input, found: FoundSensor, approach: Approach = "add the layer"
    ) -> None:
        self.graph = graph
        self.node = node
        self.found = found
        self.approach = approach
        self.adds_layer = False
        self.is_exact = True  # until the zero of a padding is rounded

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why the integers cannot be kept, if they cannot."""

    @abstractmethod
    def make_input(self) -> "tuple[SensorInput, Correction] | None":
        """The new input, and what makes its values the old ones. None if the old input keeps the integers anyway."""

    @abstractmethod
    def constant_channel(self, source: Node, model_input: SensorInput, wanted_steps: float) -> tuple[Node, float]:
        """A node that gives `source` one more channel, and its value: about so many steps, of either sign."""

    @abstractmethod
    def make_layer_of(self, affine: Affine) -> None:
        """For a correction that is in the graph, and that no layer can take."""

    def new_input(
        self, replaced: Sequence[Node], from_integers: Correction, step: float, encoding: InputEncoding
    ) -> tuple[SensorInput, Correction]:
        """`from_integers` gives the values of the last of the `replaced` nodes."""
        offset = from_integers.offset + from_integers.gain * encoding.zero_point
        correction = _without_negligible_offset(Correction(from_integers.gain / step, offset), step)
        model_input = SensorInput(
            name=self.node.name,
            origin=self.node.origin,
            inputs=[],
            shape=replaced[-1].shape,
            gain=(1 / correction.gain).float(),
            offset=(-correction.offset / correction.gain).float(),
            sensor=self.node.sensor,
            sensor_axis=self.node.sensor_axis,
            encoding=encoding,
            step=step,
            replaced=replaced,
        )
        return model_input, correction

    def run(self) -> None:
        made = self.make_input()
        if made is None:
            return
        model_input, correction = made
        graph = self.graph
        graph.redirect(model_input.replaced[-1], model_input)
        graph.inputs[graph.inputs.index(self.node)] = model_input
        graph.nodes[graph.nodes.index(self.node)] = model_input
        graph.drop_unused()
        self._push(model_input, correction, model_input)

    def _push(self, source: Node, correction: Correction, model_input: SensorInput) -> None:
        """Make all readers of `source` take it with the correction."""
        correction = _without_negligible_offset(correction, model_input.step)
        unable: list[Node | FloatOutput] = []
        for reader in dict.fromkeys(self.graph.readers(source)):
            if not (isinstance(reader, Node) and self._can_take(reader, correction, model_input.step)):
                unable.append(reader)
            elif isinstance(reader, Weighted):
                self._fold(reader, correction, model_input)
            elif type(reader) is Affine:
                self._merge(reader, correction, model_input)
            else:
                self._push(reader, self._behind(reader, correction), model_input)
        if unable and not (self.passes_integers_on and correction.is_identity):
            self._add_layer(source, correction, unable)

    def _can_take(self, reader: Node, correction: Correction, step: float) -> bool:
        if type(reader) is Affine:
            return True
        if isinstance(reader, Weighted):
            is_plain = reader.role != "copy" and reader.weight_scales is None
            if not is_plain or correction.by_channel(reader.channel_axis) is None:
                return False
            return reader.group_count == 1 or not self._needs_constant_channel(reader, correction, step)
        if isinstance(reader, Pooling):
            keeps_order = reader.op.kind == "avg" or bool((correction.gain > 0).all())
            return keeps_order and correction.by_channel(0) is not None
        if isinstance(reader, Glue) and isinstance(reader.op, ops.Pad):
            pads_channels = any(reader.op.widths[0])
            is_by_channel = correction.by_channel(0) is not None and not pads_channels
            return self.passes_integers_on and is_by_channel and _is_within_half_a_step(correction, step)
        return isinstance(reader, Glue) and isinstance(reader.op, ops.Reshape | ops.Transpose | ops.Take)

    def _behind(self, node: Node, correction: Correction) -> Correction:
        """The correction for the result of a move or a pooling, which now reads values without it."""
        if isinstance(node, Glue) and not isinstance(node.op, ops.Pad):
            return correction.moved_by(node)
        if isinstance(node, Glue) and correction.offset.any():
            self._note_rounded_padding(node)
        first_pixel = (slice(None), *[slice(1)] * (len(node.shape) - 1))
        return Correction(*(part[first_pixel].expand(node.shape) for part in correction))

    @staticmethod
    def _needs_constant_channel(layer: Weighted, correction: Correction, step: float) -> bool:
        if layer.kind == "ConvTranspose2d":  # it puts zeros between all its values
            return bool(correction.offset.any())
        return bool(layer.padding) and not _is_within_half_a_step(correction, step)

    def _note_rounded_padding(self, node: Node) -> None:
        self.is_exact = False
        self.graph.note(node.origin, "the zero of its padding is rounded to the sensor's nearest integer")

    def _fold(self, layer: Weighted, correction: Correction, model_input: SensorInput) -> None:
        if correction.is_identity:
            return
        by_channel = correction.by_channel(layer.channel_axis)
        assert by_channel is not None
        gains, offsets = by_channel
        weight = layer.weight.double()
        from_offsets = weight * layer.per_input(offsets)
        layer.weight = (weight * layer.per_input(gains)).float()

        if self._needs_constant_channel(layer, correction, model_input.step):
            wanted_steps = float((offsets / gains).abs().sum()) / model_input.step
            widened, value = self.constant_channel(layer.inputs[0], model_input, wanted_steps)
            self.graph.nodes.insert(self.graph.nodes.index(layer), widened)
            self.adds_layer = True
            layer.inputs = [widened]
            layer.weight = torch.cat([layer.weight, (from_offsets.sum(1, keepdim=True) / value).float()], 1)
            self.graph.note(
                layer.origin,
                "it takes the sensor's integers. Its padding needs a constant input channel, which costs a layer; "
                + _WAY_BACK,
            )
            return
        if offsets.any():
            extra_bias = from_offsets.flatten(1).sum(1).float()
            layer.bias = extra_bias if layer.bias is None else layer.bias + extra_bias
            if layer.padding:
                self._note_rounded_padding(layer)
        self.graph.note(layer.origin, "it takes the sensor's integers, whose scale and offset are folded into it")

    def _merge(self, affine: Affine, correction: Correction, model_input: SensorInput) -> None:
        """The model's own normalization is still a node. It vanishes if its readers can take it with the correction."""
        merged = Correction(correction.gain * affine.gain, correction.offset * affine.gain + affine.offset)
        source = affine.inputs[0]
        is_only_reader = self.graph.only_reader(source) is affine
        if is_only_reader and merged.gain.all():
            self.graph.bypass(affine)
            self._push(source, merged, model_input)
        else:
            affine.gain = merged.gain.float()
            affine.offset = merged.offset.float()

    def _add_layer(self, source: Node, correction: Correction, readers: Sequence[Node | FloatOutput]) -> None:
        affine = Affine(
            name=f"{self.node.name}_from_sensor",
            origin=self.node.origin,
            inputs=[source],
            shape=source.shape,
            gain=correction.gain.float(),
            offset=correction.offset.float(),
        )
        self.graph.nodes.insert(self.graph.nodes.index(source) + 1, affine)
        for reader in readers:
            if isinstance(reader, FloatOutput):
                reader.node = affine
            else:
                reader.inputs = [affine if operand is source else operand for operand in reader.inputs]
        first = readers[0].origin if isinstance(readers[0], Node) else "an output"
        self.graph.note(
            self.node.origin, f"{first} cannot take the sensor's integers, so a layer rescales them; {_WAY_BACK}"
        )
        self.adds_layer = True
        self.make_layer_of(affine)


def _is_within_half_a_step(correction: Correction, step: float) -> bool:
    """Whether the integer that a layer pads with is a nearest one to the real zero."""
    return bool(((correction.offset / (correction.gain * step)).abs() <= 0.5 + NEGLIGIBLE_STEPS).all())


def has_learned_scale(graph: FloatGraph, node: Node) -> bool:
    """Whether the model itself quantizes the node's values before any layer reads them."""
    readers = [reader for reader in graph.readers(node) if isinstance(reader, Node)]
    ahead_of_layers = [reader for reader in readers if isinstance(reader, Glue | Affine)]
    is_quantized = any(isinstance(reader, QdqPair) for reader in readers)
    return is_quantized or any(has_learned_scale(graph, reader) for reader in ahead_of_layers)


def _keep(keeper: IntegerKeeper, has_own_scale: bool) -> bool:
    """Returns whether the graph still computes exactly what it did."""
    graph = keeper.graph
    found = keeper.found
    if found.is_recorded:
        keeper.node.sensor = found.sensor
        keeper.node.sensor_axis = found.axis
    source = "as stated" if found.is_stated else "as the calibration shows"
    line = f"for a sensor's {found.sensor.dtype} x, the float model takes {found.formula}, {source}"
    if found.sensor.is_identity and not found.is_stated:
        line += " (if it takes x scaled, state that with --sensor)"

    is_byte = np.dtype(found.sensor.dtype).itemsize == 1
    if not is_byte or not found.fills_byte:
        graph.note(keeper.node.origin, line)
        return True
    has_own_scale = has_own_scale or has_learned_scale(graph, keeper.node)
    obstacle = "the model has a scale of its own" if has_own_scale else keeper.obstacle()
    if obstacle is not None:
        graph.note(keeper.node.origin, f"{line}. The sensor's integers are not kept, since {obstacle}")
        return True
    graph.note(keeper.node.origin, f"{line}. The input is x{' - 128' if found.sensor.dtype == 'uint8' else ''}")
    keeper.run()
    return keeper.is_exact


def keep_integers(
    graph: FloatGraph, keepers: Sequence[IntegerKeeper], samples: Samples, with_own_scale: Collection[Node] = ()
) -> None:
    """Run each keeper, and check that the graph's outputs are still the same.

    `with_own_scale` are inputs that are to keep a scale of the model's, though the graph does not show it.
    """
    if not keepers:
        return
    batch = calibration.some(samples, _CHECKED_INPUTS)
    expected = graph.run(batch)
    are_exact = [_keep(keeper, keeper.node in with_own_scale) for keeper in keepers]
    if not all(are_exact):
        return
    for before, after in zip(expected, graph.run(batch)):
        if relative_noise(before, after) > _MOST_NOISE:
            raise MismatchError(
                "folding the sensor's scale into the first layers changed the model's outputs. Convert it with "
                "--sensor none (sensor='none'), and please report this."
            )


def with_sensor(encoding: InputEncoding, node: Input) -> InputEncoding:
    """An encoding has one channel axis, so it cannot name a sensor whose channels are on another."""
    sensor = node.sensor
    if sensor is None:
        return encoding
    if not isinstance(sensor.scale, list) and not isinstance(sensor.offset, list):
        return replace(encoding, sensor=sensor)
    has_own_axis = isinstance(encoding.scale, list) or isinstance(encoding.origin, list)
    if has_own_axis and encoding.axis != node.sensor_axis:
        return encoding
    return replace(encoding, sensor=sensor, axis=node.sensor_axis)
