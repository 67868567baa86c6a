"""Where a description's layers get their weights: blank ones, where only shapes are wanted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.files import InputError, listing, warn
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Shape
from bittrue.importer.description.misfits import Misfit, MisfitError
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.devices import Device


@dataclass(frozen=True)
class Parameters:
    """A layer's parameters, as a quantized checkpoint holds them."""

    key: str  # the layer's name in the checkpoint
    weight: Array
    bias: Array | None = None
    bits: int = 8
    output_shift: float = 0.0
    final_scale: float = 0.0


def bits_of(layer: Layer) -> int | None:
    return 1 if layer.quantization == "binary" else layer.quantization


class WeightSource:
    """Without a checkpoint: zeros, in the shapes that the description states or suggests."""

    is_blank = True

    def __init__(self, description: Description, num_classes: Any = None) -> None:
        self.description = description
        if num_classes is not None and (type(num_classes) is not int or num_classes < 1):
            raise InputError(f"num_classes is {num_classes!r}. Give a positive whole number.")
        self._num_classes = num_classes
        self._estimated: dict[str, None] = {}  # an ordered set: the layers whose channels were counted from a mask
        self.left_over: list[str] = []  # the checkpoint's layers that the description has no use for
        self.cautions: dict[int, str] = {}

    def _outputs(self, layer: Layer, channels: int) -> int:
        readers = [x for x in self.description.layers if layer.index in x.in_sequences]
        readers = [x for x in readers if (len(x.in_sequences) == 1 or x.eltwise) and not x.in_dim]
        stated = [
            layer.out_channels,
            channels if layer.groups == channels > 1 else None,
            *(x.in_channels or (x.groups if x.groups > 1 else None) for x in readers if not x.flatten),
            self._num_classes if layer is self.description.layers[-1] else None,
        ]
        if found := next(filter(None, stated), None):
            return found
        if mask := next(filter(None, (layer.output_processors, *(x.processors for x in readers))), None):
            self._estimated[layer.label] = None
            return mask.bit_count()
        classes = "give --arg num_classes=N, " if layer is self.description.layers[-1] else ""
        cause = "without a checkpoint, nothing tells how many channels it puts out."
        raise MisfitError(layer, "", cause, f"Add out_channels: N to it, {classes}or give a checkpoint with -c.")

    def take(self, layer: Layer, channels: int, kernel: Shape) -> Parameters:
        """For a layer that takes its own. `channels` and `kernel` are what the description leads one to expect."""
        outputs = self._outputs(layer, channels)
        first, second = (channels, outputs) if layer.operation == "convtranspose2d" else (outputs, channels)
        shape = (first, max(second // layer.groups, 1), *kernel)
        if math.prod(shape) > MAX_TENSOR_VALUES:
            cause = f"its weights would have shape {shape}, past the limit of {MAX_TENSOR_VALUES} values."
            raise MisfitError(layer, "", cause, "Check its channels and the input's shape.")
        return Parameters(layer.label, np.full(shape, layer.quantization == "binary", np.int8))

    def miscount(self) -> Misfit | None:
        return None

    def as_generated(self, layer: Layer, parameters: Parameters, device: Device) -> Parameters:
        """With the layer's keys, and what else the generator makes of them."""
        return overridden(parameters, layer, bits_of(layer))

    def weightless_scales(self) -> list[float]:
        """The final scales of pooling and element-wise layers, where they have one."""
        return []

    def announce(self) -> None:
        """Warn of what was assumed."""
        if self._estimated:
            warn(
                f"{self.description.path}: the channels of layer(s) {listing(self._estimated)} are counted from "
                "processor masks, which is too few for a layer with more than 64. Add out_channels to such layers, "
                "or give a checkpoint with -c."
            )


def overridden(parameters: Parameters, layer: Layer, width: int | None) -> Parameters:
    """With another width and the layer's `output_shift`. The bias keeps its bytes, as in the code generator."""
    bits = width or parameters.bits
    bias = parameters.bias
    if bias is not None and bits != parameters.bits:
        bias = np.floor(bias / 2 ** (parameters.bits - 1)) * 2 ** (bits - 1)
    shift = parameters.output_shift if layer.output_shift is None else layer.output_shift
    return Parameters(parameters.key, parameters.weight, bias, bits, shift, parameters.final_scale)
