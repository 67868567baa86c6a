"""A description's weights, as the generator takes them from a checkpoint."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from bittrue.files import InputError, listing, warn
from bittrue.files.values import Shape
from bittrue.importer.checkpoint import quantizing, weights
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.importer.description.misfits import Misfit, MisfitError
from bittrue.importer.description.weight_sources import Parameters, WeightSource, bits_of, overridden
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.devices import WIDTHS, Device

_USUAL_EPS = 1e-5  # for inspecting and for diff; a description is not run on a guess


def _with_plain_keys(checkpoint: Checkpoint, needed: int) -> Checkpoint:
    """The generator takes any key that ends in `.weight`, with the flags that lie two parts up the key."""
    if checkpoint.layers and not checkpoint.is_quantized:
        return checkpoint
    modules = [
        key.removesuffix(".weight") for key, x in checkpoint.state.items() if key.endswith(".weight") and x.ndim > 1
    ]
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
        self._no_bias = no_bias
        checkpoint = _with_plain_keys(checkpoint, len(self.owners))
        self.left_over = [prefix[:-1] for prefix in checkpoint.layers[len(self.owners) :]]
        checkpoint.require_finite()
        self._checkpoint = checkpoint
        self._quantized = checkpoint.is_quantized
        self._prefixes = dict(zip((layer.index for layer in self.owners), checkpoint.layers))
        if self._quantized:
            weights.require_folded(checkpoint, "Quantize the trained checkpoint again, or give that one.")

    def require_runnable(self) -> None:
        """Neither file tells the `eps` of a batch normalization, and the weights depend on it."""
        weights.require_folded(
            self._checkpoint,
            "A description does not tell its eps. Run bittrue quantize with --model MODEL.py or --bn-eps, and give "
            "the checkpoint that it writes.",
        )

    def miscount(self) -> Misfit | None:
        names = [prefix[:-1] for prefix in self._checkpoint.layers]
        count = len(self.owners)
        if count == len(names):
            return None
        layer = self.owners[len(names)] if count > len(names) else self.description.layers[-1]
        cause = f"the description has {count} layer(s) with weights, and {self._checkpoint.path} has {len(names)}"
        if count > len(names):
            remedy = (
                "Remove a layer, or mark one that has no weights with operation: none or weight_source. If identity "
                "layers were added, use the checkpoint that has them: in diff, as --description-checkpoint beside -c."
            )
            return Misfit(layer, layer.line, f"{cause}, so none are left for this one.", remedy)
        remedy = "Add the missing layer, or give the checkpoint of this network."
        return Misfit(layer, layer.line, f"{cause}, so {listing(names[count:])} would be left over.", remedy)

    def as_generated(self, layer: Layer, parameters: Parameters, device: Device) -> Parameters:
        bits = bits_of(layer)
        magnitudes = np.abs(parameters.weight)
        is_binary = device.binary_weights and bool((magnitudes == 1).all())
        if bits is None and parameters.bits > 1 and (is_binary or not magnitudes.any()):
            bits = 1
            if is_binary:
                kind = "-1 or +1, which the generator takes as binary"
            else:
                kind = "zero, which the generator takes as 1-bit"
            self.cautions[layer.index] = (
                f"{self.description.path}:{layer.line}: layer {layer.label}: its weights are all "
                f"{kind}, so its total shift rises by {parameters.bits - 1}. "
                f"Set quantization: {parameters.bits} to compute what the model does."
            )
        if layer.index in self._no_bias:
            parameters = replace(parameters, bias=None)
        return overridden(parameters, layer, bits)

    def weightless_scales(self) -> list[float]:
        checkpoint = self._checkpoint
        weighted = set(checkpoint.layers)
        prefixes = [key.removesuffix("final_scale") for key in checkpoint.state if key.endswith(".final_scale")]
        scales = [checkpoint.flag(prefix, "final_scale") for prefix in prefixes if prefix not in weighted]
        return [scale for scale in scales if scale]

    def take(self, layer: Layer, channels: int, kernel: Shape) -> Parameters:
        if layer.index not in self._prefixes:
            raise MisfitError(layer, "", "the checkpoint has no weights left for it.", "Remove a layer.")
        checkpoint = self._checkpoint
        prefix = self._prefixes[layer.index]
        state = checkpoint.state
        path = checkpoint.path
        bits = checkpoint.flag(prefix, "weight_bits") or 8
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
            options = quantizing.Options(weight_bits=bits_of(layer))
            found, bits, shift = quantizing.quantize_layer(checkpoint, prefix, options, traits)
            weight, bias = found.weight, found.bias
        stored = weight.double().numpy(), None if bias is None else bias.double().numpy()
        return Parameters(prefix[:-1], *stored, int(bits), shift, checkpoint.flag(prefix, "final_scale"))

    def announce(self) -> None:
        checkpoint = self._checkpoint
        arch = self.description.arch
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
        if checkpoint.layers and self._quantized:
            weights.check_quantized(checkpoint)
        elif checkpoint.layers:
            weights.announce_quantizing(checkpoint)
        if unfolded := [x[:-1] for x in checkpoint.layers if x + "bn.running_var" in checkpoint.state]:
            warn(
                f"{checkpoint.path}: the batch normalization of {listing(unfolded)} is folded with eps "
                f"{_USUAL_EPS:g}. If the model has another, use bittrue quantize --model first."
            )
