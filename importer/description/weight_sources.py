"""Where a description's layers get their weights: from a checkpoint, or blank where only shapes are wanted."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bittrue.files import InputError, listing, warn
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Shape
from bittrue.importer.checkpoint import quantizing, weights
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.importer.description.misfits import Misfit, MisfitError
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.devices import WIDTHS, Device

_USUAL_EPS = 1e-5


@dataclass(frozen=True)
class Parameters:
    """A layer's, as a quantized checkpoint holds them."""

    key: str  # the layer's name in the checkpoint
    weight: Array
    bias: Array | None = None
    bits: int = 8
    output_shift: float = 0.0
    final_scale: float = 0.0


def _bits(layer: Layer) -> int | None:
    return 1 if layer.quantization == "binary" else layer.quantization


class WeightSource:
    """Without a checkpoint: zeros, in the shapes that the description states or suggests."""

    is_blank = True

    def __init__(self, description: Description, num_classes: Any = None) -> None:
        self.description = description
        if num_classes is not None and (type(num_classes) is not int or num_classes < 1):
            raise InputError(f"num_classes is {num_classes!r}. Give a positive whole number.")
        self._num_classes, self._estimated = num_classes, dict[str, None]()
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
        return _overridden(parameters, layer, _bits(layer))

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


def _with_plain_keys(checkpoint: Checkpoint, needed: int) -> Checkpoint:
    """The generator takes any key that ends in `.weight`, with the flags that lie two parts up the key."""
    if checkpoint.layers and not checkpoint.is_quantized:
        return checkpoint
    modules = [key[:-7] for key, x in checkpoint.state.items() if key.endswith(".weight") and x.ndim > 1]
    taken = modules[:needed] if checkpoint.layers else modules
    plain = {module for module in taken if module.rpartition(".")[2] != "op"}
    state = {}
    for key, value in checkpoint.state.items():
        module, _, name = key.rpartition(".")
        state[f"{module}.op.{name}" if module in plain and name in ("weight", "bias") else key] = value
    for module, flag in itertools.product(plain, ("weight_bits", "output_shift")):
        if (key := f"{module.rpartition('.')[0]}.{flag}") in state:
            state[f"{module}.{flag}"] = state[key]
        elif flag == "output_shift" and any(key.endswith(".output_shift") for key in checkpoint.state):
            state.setdefault(f"{module}.{flag}", torch.zeros(1))
    return replace(checkpoint, state=state)


class FromCheckpoint(WeightSource):
    is_blank = False

    def __init__(self, description: Description, checkpoint: Checkpoint, no_bias: Sequence[int] = ()) -> None:
        super().__init__(description)
        if stray := [index for index in no_bias if index not in range(len(description.layers))]:
            last = len(description.layers) - 1
            raise InputError(
                f"--no-bias: {description.path} has no layer {listing(stray)}. Give indices from 0 to {last}."
            )
        self.owners = [layer for layer in description.layers if layer.has_weights and layer.weight_source is None]
        self._no_bias, checkpoint = no_bias, _with_plain_keys(checkpoint, len(self.owners))
        self.left_over = [prefix[:-1] for prefix in checkpoint.layers[len(self.owners) :]]
        checkpoint.require_finite()
        self._checkpoint, self._quantized = checkpoint, checkpoint.is_quantized
        self._prefixes = dict(zip((layer.index for layer in self.owners), checkpoint.layers))
        if self._quantized:
            weights.require_folded(checkpoint, "Quantize the trained checkpoint again, or give that one.")

    def miscount(self) -> Misfit | None:
        names, count = [prefix[:-1] for prefix in self._checkpoint.layers], len(self.owners)
        if count == len(names):
            return None
        layer = self.owners[len(names)] if count > len(names) else self.description.layers[-1]
        cause = f"the description has {count} layer(s) with weights, and {self._checkpoint.path} has {len(names)}"
        if count > len(names):
            remedy = "Remove a layer, or mark one that has no weights with operation: none or weight_source."
            return Misfit(layer, layer.line, f"{cause}, so none are left for this one.", remedy)
        remedy = "Add the missing layer, or give the checkpoint of this network."
        return Misfit(layer, layer.line, f"{cause}, so {listing(names[count:])} would be left over.", remedy)

    def as_generated(self, layer: Layer, parameters: Parameters, device: Device) -> Parameters:
        bits, magnitudes = _bits(layer), np.abs(parameters.weight)
        is_binary = device.binary_weights and bool((magnitudes == 1).all())
        if bits is None and parameters.bits > 1 and (is_binary or not magnitudes.any()):
            bits, kind = (
                1,
                "-1 or +1, which the generator takes as binary"
                if is_binary
                else "zero, which the generator takes as 1-bit",
            )
            self.cautions[layer.index] = (
                f"{self.description.path}:{layer.line}: layer {layer.label}: its weights are all "
                f"{kind}, so its total shift rises by {parameters.bits - 1}. "
                f"Set quantization: {parameters.bits} to compute what the model does."
            )
        if layer.index in self._no_bias:
            parameters = replace(parameters, bias=None)
        return _overridden(parameters, layer, bits)

    def weightless_scales(self) -> list[float]:
        checkpoint, weighted = self._checkpoint, set(self._checkpoint.layers)
        prefixes = [key.removesuffix("final_scale") for key in checkpoint.state if key.endswith(".final_scale")]
        return [scale for x in prefixes if x not in weighted and (scale := checkpoint.flag(x, "final_scale"))]

    def take(self, layer: Layer, channels: int, kernel: Shape) -> Parameters:
        if layer.index not in self._prefixes:
            raise MisfitError(layer, "", "the checkpoint has no weights left for it.", "Remove a layer.")
        checkpoint, prefix = self._checkpoint, self._prefixes[layer.index]
        state, path, bits = checkpoint.state, checkpoint.path, checkpoint.flag(prefix, "weight_bits") or 8
        weight, bias = state[prefix + "op.weight"], state.get(prefix + "op.bias")
        shift = checkpoint.flag(prefix, "output_shift")
        if prefix + "output_shift" not in state and any(key.endswith(".output_shift") for key in state):
            raise InputError(f"{path}: {prefix}output_shift is missing. Save or quantize the checkpoint again.")
        if bits not in WIDTHS:
            raise InputError(f"{path}: {prefix}weight_bits is {bits:g}, and the chip has 1, 2, 4 or 8.")
        if not self._quantized:
            if layer.quantization == "binary":
                cause = f"it has binary weights, and {path} is a trained checkpoint, for which no rule makes any."
                raise MisfitError(layer, "quantization", cause, "Give a quantized one whose weights are -1 and +1.")
            traits = quantizing.Traits(_USUAL_EPS, layer.groups if layer.operation == "convtranspose2d" else None)
            options = quantizing.Options(weight_bits=_bits(layer))
            found, bits, shift = quantizing.quantize_layer(checkpoint, prefix, options, traits)
            weight, bias = found.weight, found.bias
        stored = weight.double().numpy(), None if bias is None else bias.double().numpy()
        return Parameters(prefix[:-1], *stored, int(bits), shift, checkpoint.flag(prefix, "final_scale"))

    def announce(self) -> None:
        checkpoint, arch = self._checkpoint, self.description.arch
        if arch and checkpoint.arch and arch.lower() != checkpoint.arch.lower():
            warn(
                f"{self.description.path}: its arch is '{arch}', and that of {checkpoint.path} is "
                f"'{checkpoint.arch}'. The code generator refuses that."
            )
        for caution in self.cautions.values():
            warn(caution)
        if self.left_over:
            warn(
                f"{self.description.path}: the weights of {listing(self.left_over)} in {checkpoint.path} are unused, "
                "as the description ends before them. The generator leaves them out too."
            )
        if checkpoint.layers:
            (weights.check_quantized if self._quantized else weights.announce_quantizing)(checkpoint)
        if unfolded := [x[:-1] for x in checkpoint.layers if x + "bn.running_var" in checkpoint.state]:
            warn(
                f"{checkpoint.path}: the batch normalization of {listing(unfolded)} is folded with eps "
                f"{_USUAL_EPS:g}. If the model has another, use bittrue quantize --model first."
            )


def _overridden(parameters: Parameters, layer: Layer, width: int | None) -> Parameters:
    """With another width and the layer's `output_shift`. The bias keeps its bytes, as in the code generator."""
    bits, bias = width or parameters.bits, parameters.bias
    if bias is not None and bits != parameters.bits:
        bias = np.floor(bias / 2 ** (parameters.bits - 1)) * 2 ** (bits - 1)
    shift = parameters.output_shift if layer.output_shift is None else layer.output_shift
    return Parameters(parameters.key, parameters.weight, bias, bits, shift, parameters.final_scale)
