"""Keeping a sensor's integers on the chip, which has no zero points: it pads with the integer 0, the pixel 128."""

import numpy as np
import torch

from bittrue.conversion.encoding import as_numbers
from bittrue.conversion.float_graph.channels import per_channel
from bittrue.conversion.float_graph.nodes import Affine, Glue, Node, Weighted
from bittrue.conversion.max7800x.diagonal import diagonal_layer
from bittrue.conversion.max7800x.rewriting.fusing import ChipFuser
from bittrue.conversion.max7800x.rewriting.glue_removal import glue_left_to_encode
from bittrue.conversion.sensor.keeping import (
    NEGLIGIBLE_STEPS,
    Correction,
    IntegerKeeper,
    SensorInput,
    float_shape_of,
    integers_to_values,
)
from bittrue.files import sizes_text
from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph import ops
from bittrue.graph.encoding import InputEncoding, Move, Pad
from bittrue.graph.encoding.layout import move_of, transposing


def _padding_integers(from_integers: Correction, widths: ops.Widths) -> int | tuple[int, ...] | None:
    """The integer that is nearest to the value 0: one for all channels, or one for each. None if there is none."""
    nearest = torch.floor(-from_integers.offset / from_integers.gain + 0.5 + NEGLIGIBLE_STEPS)
    by_channel = per_channel(nearest, 0)
    if by_channel is None or by_channel.min() < LOWEST or by_channel.max() > HIGHEST:
        return None
    integers = tuple(by_channel.long().tolist())
    if len(set(integers)) == 1:
        return integers[0]
    return None if any(widths[0]) else integers


class ChipIntegerKeeper(IntegerKeeper):
    passes_integers_on = False  # a sum, for one, gives its operands the range of its result

    def _laid_out(self) -> tuple[list[Move], Correction] | None:
        """The moves that `encode` makes, and the values behind them. None if it would have no integer to pad with."""
        from_integers = integers_to_values(self.node, self.found)
        moves: list[Move] = list(transposing(self.node.order))
        for glue in glue_left_to_encode(self.graph, self.node):
            if not isinstance(glue.op, ops.Pad):
                moves.append(move_of(glue.op))
                from_integers = from_integers.moved_by(glue)
                continue
            integers = _padding_integers(from_integers, glue.op.widths)
            if integers is None:
                return None
            moves.append(Pad(glue.op.widths, integers))
            padded = (np.pad(part.numpy(), glue.op.widths, mode="edge") for part in from_integers)
            from_integers = Correction(*map(torch.from_numpy, padded))
        return moves, from_integers

    def _leave_padding_to_encode(self) -> None:
        """Make a first convolution's padding a move of the input, if the convolution is the input's only reader."""
        source = [self.node, *glue_left_to_encode(self.graph, self.node)][-1]
        layer = self.graph.only_reader(source)
        if not isinstance(layer, Weighted) or not layer.padding or layer.kind == "ConvTranspose2d":
            return
        pad = ops.Pad(((0, 0), *[(layer.padding, layer.padding)] * (len(source.shape) - 1)))
        laid_out = self._laid_out()
        if laid_out is None or _padding_integers(laid_out[1], pad.widths) is None:
            return
        shape = pad.infer(ops.Value(source.shape)).shape
        padded = Glue(name=f"{self.node.name}_padded", origin=layer.origin, inputs=[source], shape=shape, op=pad)
        self.graph.insert_after(source, padded)
        layer.padding = 0
        self.graph.note(
            layer.origin,
            f"encode pads its input to {sizes_text(shape)}, since the network would not fit with a layer for that",
        )

    def run(self) -> None:
        if self.approach == "pad in encode":
            self._leave_padding_to_encode()
        super().run()

    def obstacle(self) -> str | None:
        if self.approach == "give the integers up":
            return f"the network would then not fit the {self.graph.target.name}"
        return "none of them stands for the zeros that encode pads with" if self._laid_out() is None else None

    def make_input(self) -> tuple[SensorInput, Correction] | None:
        laid_out = self._laid_out()
        assert laid_out is not None
        moves, from_integers = laid_out
        step = float(np.float32(from_integers.gain.abs().mean()))
        is_power_of_two = np.frexp(step)[0] == 0.5 and bool((from_integers.gain == step).all())
        if is_power_of_two and not from_integers.offset.any() and not self.found.is_stated:
            return None  # such inputs get a lossless scale like any others, and may be added to a layer's result

        sensor = self.found.sensor
        middle = 128 if sensor.dtype == "uint8" else 0
        origin = as_numbers(np.array(sensor.offset) + middle * np.array(sensor.scale))
        encoding = InputEncoding(
            float_shape_of(self.node), sensor.scale, origin, axis=self.found.axis, layout=tuple(moves)
        )
        chain: list[Glue] = glue_left_to_encode(self.graph, self.node)
        return self.new_input([self.node, *chain], from_integers, step, encoding)

    def constant_channel(self, source: Node, model_input: SensorInput, wanted_steps: float) -> tuple[Node, float]:
        """A copy whose further channel has only a bias. That is the lowest integer, which a bias of any bits holds."""
        layer = diagonal_layer(source, f"{model_input.name}_widened", model_input.origin)
        channels, *sizes = source.shape
        value = LOWEST * model_input.step
        layer.shape = (channels + 1, *sizes)
        layer.weight = torch.cat([layer.weight, torch.zeros_like(layer.weight[:1])])
        layer.bias = torch.tensor([0.0] * channels + [value])
        return layer, value

    def make_layer_of(self, affine: Affine) -> None:
        ChipFuser(self.graph).visit_unfused(affine)
