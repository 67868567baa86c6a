"""Keeping a sensor's integers in a TFLite file, whose input has one scale and one zero point for all channels."""

import math

import numpy as np

from bittrue.conversion.encoding import as_numbers
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Input, Node
from bittrue.conversion.sensor.finding import FoundSensor
from bittrue.conversion.sensor.keeping import (
    NEGLIGIBLE_STEPS,
    Correction,
    IntegerKeeper,
    SensorInput,
    integers_to_values,
)
from bittrue.conversion.tflite_micro.nodes import ConstantChannel
from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph.encoding import InputEncoding


class Int8IntegerKeeper(IntegerKeeper):
    passes_integers_on = True

    def __init__(self, graph: FloatGraph, node: Input, found: FoundSensor, activation_bits: int) -> None:
        super().__init__(graph, node, found)
        self._activation_bits = activation_bits

    def obstacle(self) -> str | None:
        return None if self._activation_bits == 8 else "the input has 16 bits"

    def make_input(self) -> tuple[SensorInput, Correction]:
        """The port gets the scale and zero point that come nearest to the float model's data."""
        sensor = self.found.sensor
        scales = np.atleast_1d(sensor.scale)
        middle = 128 if sensor.dtype == "uint8" else 0
        zeros = -np.array(sensor.offset) / scales - middle  # the integers that stand for 0, before any rounding
        zero_point = int(np.clip(math.floor(zeros.mean() + 0.5 + NEGLIGIBLE_STEPS), LOWEST, HIGHEST))
        steps_off = zero_point - zeros
        origin = as_numbers(np.where(np.abs(steps_off) < NEGLIGIBLE_STEPS, 0, steps_off * scales))
        step = float(np.float32(scales.mean()))
        scale = sensor.scale if isinstance(sensor.scale, list) else step
        encoding = InputEncoding(self.node.shape, scale, origin, zero_point, axis=self.found.axis, ties="away")
        return self.new_input([self.node], integers_to_values(self.node, self.found), step, encoding)

    def constant_channel(self, source: Node, model_input: SensorInput, wanted_steps: float) -> tuple[Node, float]:
        """With the wanted value, that channel's weights are about as large as the others."""
        zero_point = model_input.encoding.zero_point
        steps = math.ceil(wanted_steps)
        signed_steps = min(steps, HIGHEST - zero_point) if zero_point < 0 else max(-steps, LOWEST - zero_point)
        value = signed_steps * model_input.step
        channels, *sizes = source.shape
        name = f"{model_input.name}_widened"
        widened = ConstantChannel(
            name=name, origin=model_input.origin, inputs=[source], shape=(channels + 1, *sizes), value=value
        )
        return widened, value

    def make_layer_of(self, affine: Affine) -> None:
        """The lowering has a form for it as it is."""
