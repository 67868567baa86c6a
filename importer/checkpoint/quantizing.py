"""From a trained checkpoint to the one that goes to the chip.

Each layer's batch normalization is folded, its weights and bias are scaled and rounded, and its flags are set for
simulate mode. Everything else in the file stays as it is, in its order. A layer is named by the prefix of its keys,
such as "conv1.".
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files import InputError, choose, listing, place, reading, suggest, warn
from bittrue.graph.ops import swap_channels
from bittrue.importer.checkpoint import weights
from bittrue.importer.checkpoint.reader import MADE_UP_ARCH, Checkpoint
from bittrue.importer.modules import FACTORY_NAME
from bittrue.importer.weight_budget import require_budget
from bittrue.layers.arithmetic import quantizer
from bittrue.layers.base import ChipLayer, label
from bittrue.layers.capture.deploy import weighted_layers
from bittrue.targets.max7800x.devices import WIDTHS

DEFAULT_METHOD = "MAX_BIT_SHIFT"
_MADE_BY_QUANTIZE = "made_by_quantize"  # among the extras: see `is_result_of_quantize`


@dataclass(frozen=True)
class Options:
    clip_method: str | None = None
    scale: float | None = None
    stddev: float | None = None
    weight_bits: int | None = None
    bn_eps: float | None = None
    arch: str | None = None
    calibrates: bool = False
    max_weight_bytes: int | None = None
    transposed: Sequence[str] | None = None  # the layers with square weights that are transposed convolutions

    @property
    def method(self) -> str:
        return (self.clip_method or DEFAULT_METHOD).upper()

    def __post_init__(self) -> None:
        choose("clip method", self.method, _FACTORS)
        for name, value, method in (("scale", self.scale, "SCALE"), ("stddev", self.stddev, "STDDEV")):
            if value is not None and self.method != method:
                raise InputError(f"--{name} goes with --clip-method {method}, and would be ignored.")
        for name, value in (("scale", self.scale), ("stddev", self.stddev), ("bn-eps", self.bn_eps)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"--{name} is {value}, and it must be above 0.")
        if self.weight_bits not in (None, *WIDTHS):
            raise InputError(f"--weight-bits is {self.weight_bits}, and the chip has weights of 1, 2, 4 or 8 bits.")
        if self.transposed is not None and self.bn_eps is None:
            raise InputError("--transposed goes with --bn-eps, and would be ignored.")
        if isinstance(self.transposed, str):
            raise InputError(f"transposed is '{self.transposed}'. Give a list of layers' names, or [] for none.")
        if self.calibrates and self.method != DEFAULT_METHOD:
            raise InputError(f"--clip-method {self.method} ignores the shifts that --calibration sets. Leave it out.")
        if self.max_weight_bytes is not None:
            require_budget(self.max_weight_bytes)
            if self.weight_bits:
                raise InputError("--max-weight-bytes chooses the bits that --weight-bits sets. Give one of the two.")
            if not self.calibrates:
                raise InputError("--max-weight-bytes measures on data. Add --model MODEL.py --calibration X.npy.")


def _deviations(rows: Tensor, options: Options) -> Tensor:
    reach = (options.stddev or 2.0) * rows.std().nan_to_num()
    return torch.stack([rows.mean() - reach, rows.mean() + reach]).clamp(rows.min(), rows.max()).abs().max()


# The older methods' factors, from the weights with a row for each output channel
_FACTORS: dict[str, Callable[[Tensor, Options], Tensor | float] | None] = {
    DEFAULT_METHOD: None,
    "SCALE": lambda rows, options: options.scale or 0.85,
    "MAX": lambda rows, _: rows.abs().max(),
    "AVGMAX": lambda rows, _: torch.maximum(rows.amin(1).mean().abs(), rows.amax(1).mean().abs()),
    "STDDEV": _deviations,
}


@dataclass(frozen=True)
class LayerReport:
    name: str
    bits: int
    shift: int
    clipped: float  # the share of weights and biases that did not fit


@dataclass(frozen=True)
class Quantization:
    checkpoint: dict[str, Any] = field(repr=False)  # as it is saved
    method: str
    layers: list[LayerReport]
    policy: dict[str, Any] | None = None  # what `max_weight_bytes` chose, as `prepare_qat` takes it

    def to_json(self) -> dict[str, Any]:
        return {"method": self.method, "layers": [vars(layer) for layer in self.layers], "policy": self.policy}


@dataclass(frozen=True)
class Traits:
    """What a checkpoint does not record of a layer."""

    eps: float | None
    transposed_groups: int | None = None
    in_software: bool = False


def _modules(model: nn.Module | None) -> dict[str, nn.Module]:
    """The chip layers by each prefix that their keys have."""
    named = () if model is None else model.named_modules(remove_duplicate=False)
    return {f"{name}." if name else "": module for name, module in named if isinstance(module, ChipLayer)}


def _traits_from_model(module: Any, options: Options) -> Traits:
    batchnorm = module._modules.get("bn")
    return Traits(
        eps=options.bn_eps if batchnorm is None else batchnorm.eps,
        transposed_groups=module.op.groups if isinstance(module.op, nn.ConvTranspose2d) else None,
        in_software=not hasattr(module, "output_shift"),
    )


def _traits(trained: Checkpoint, layer: str, module: Any, options: Options) -> Traits:
    """From the model's layer, or else as far as the shapes, the keys and the options tell."""
    if module is not None:
        return _traits_from_model(module, options)
    state = trained.state
    weight = state[layer + "op.weight"]
    bias = state.get(layer + "op.bias")
    output_channels = len(weight) if bias is None else bias.numel()
    # A transposed convolution has its input channels on the weight's first axis.
    is_transposed = output_channels != len(weight) or label(layer[:-1]) in (options.transposed or ())
    groups = output_channels // weight.shape[1] if weight.ndim == 4 and is_transposed else None
    others_have_shift = any(other + "output_shift" in state for other in trained.layers)
    has_flags = any(layer + flag in state for flag in weights.FLAGS)
    return Traits(options.bn_eps, groups, in_software=others_have_shift and not has_flags and weight.ndim == 2)


def _square_unfolded_layers(trained: Checkpoint) -> list[str]:
    """The layers whose batch normalization folds along one axis or the other, and whose keys do not tell which."""
    names = []
    for layer in trained.layers:
        shape = trained.state[layer + "op.weight"].shape
        # The chip's transposed convolutions are all 3x3.
        may_be_transposed = shape[2:] == (3, 3) and shape[0] == shape[1] > 1
        if may_be_transposed and layer + "bn.running_var" in trained.state:
            names.append(label(layer[:-1]))
    return names


def _require_foldable_without_model(trained: Checkpoint, options: Options) -> None:
    square_layers = _square_unfolded_layers(trained)
    if options.bn_eps is None:
        remedy = "To fold it now, give --model MODEL.py --sample X.npy, or --bn-eps 1e-5"
        remedy += " --transposed none if it has no ConvTranspose2d." if square_layers else "."
        if trained.layers_without_qat:
            remedy += " It had no QAT, so --model MODEL.py --calibration X.npy keeps more of its accuracy."
        weights.require_folded(trained, remedy)
    if square_layers and options.transposed is None:
        raise InputError(
            f"{trained.path}: {listing(square_layers)}: square weights can be a Conv2d's or a ConvTranspose2d's, and "
            "batch normalization folds differently into the two. Add --transposed none if no layer is transposed, or "
            f"name those that are, as in --transposed {square_layers[0]} (transposed=[...] in Python). "
            "Or give --model MODEL.py --sample X.npy."
        )
    convolutions = [label(layer[:-1]) for layer in trained.layers if trained.state[layer + "op.weight"].ndim == 4]
    for name in options.transposed or ():
        if name not in convolutions:
            raise InputError(f"--transposed {name}: is no 2D layer of {trained.path}. {suggest(name, convolutions)}")


def require_options_agree(options: Options, model: nn.Module) -> None:
    """The model tells each layer's `eps` and kind, so options that say otherwise would be ignored."""
    if options.transposed is not None:
        raise InputError("--transposed says what --model shows, and would be ignored. Leave it out.")
    if options.bn_eps is None:
        return
    for layer, module in _modules(model).items():
        batchnorm = module._modules.get("bn")
        if batchnorm is not None and batchnorm.eps != options.bn_eps:
            raise InputError(
                f"--bn-eps is {options.bn_eps:g}, and the model's {layer}bn has eps {batchnorm.eps:g}. "
                "Leave out --bn-eps, or correct the model."
            )


def _folded(trained: Checkpoint, layer: str, traits: Traits) -> tuple[Tensor, Tensor | None]:
    """The layer's weight and bias, with any batch normalization folded in."""
    state = trained.state
    weight = state[layer + "op.weight"].float()
    bias = state.get(layer + "op.bias")
    prefix = layer + "bn."
    statistics = {key.removeprefix(prefix): value.float() for key, value in state.items() if key.startswith(prefix)}
    if not statistics:
        return weight, bias
    shapes = {tuple(value.shape) for key, value in statistics.items() if key != "num_batches_tracked"}
    is_complete = {"running_mean", "running_var"} <= statistics.keys()
    if traits.eps is None or bias is None or not is_complete or shapes != {tuple(bias.shape)}:
        raise InputError(f"{trained.path}: {layer}bn does not fit its layer, or the model has none there.")
    with reading(trained.path, f"a checkpoint with batch normalization in {layer[:-1]}"):
        folded = quantizer.fold_batchnorm(weight, bias.float(), statistics, traits.eps, traits.transposed_groups)
    if not all(torch.isfinite(part).all() for part in folded):
        raise InputError(f"{trained.path}: folding {layer}bn gives NaN: its running_var is negative.")
    return folded


def _weight_bits(trained: Checkpoint, layer: str, options: Options, traits: Traits) -> int:
    if traits.in_software:
        return 8
    return options.weight_bits or int(trained.flag(layer, "weight_bits")) or 8  # the flag is 0 without QAT


def quantize_layer(
    trained: Checkpoint, layer: str, options: Options, traits: Traits
) -> tuple[quantizer.Quantized, int, float]:
    """The one way from a trained checkpoint's layer to the chip's integers, their bits and the output shift."""
    weight, bias = _folded(trained, layer, traits)
    bits = _weight_bits(trained, layer, options, traits)
    quantile = trained.flag(layer, "shift_quantile", 1.0)
    stored_shift = trained.flag(layer, "output_shift")
    if bits not in WIDTHS or not 0 <= quantile <= 1:
        raise InputError(
            f"{trained.path}: {layer[:-1]} has weight_bits {bits} and shift_quantile {quantile:g}, where 1, 2, 4 or 8 "
            "and a share within 0..1 belong."
        )

    find_factor = _FACTORS[options.method]
    if find_factor is not None:
        by_output_channel = weight
        if traits.transposed_groups:
            by_output_channel = torch.from_numpy(swap_channels(weight.numpy(), traits.transposed_groups))
        factor = find_factor(by_output_channel.flatten(1), options)
        return quantizer.quantize_values(weight, bias, bits, factor), bits, stored_shift
    if traits.in_software:
        return quantizer.quantize_values(weight, bias, bits, 1.0), bits, stored_shift
    threshold = trained.flag(layer, "activation_threshold")
    values, shift = quantizer.quantize_layer(weight, bias, bits, quantile, threshold)
    return values, bits, shift


def _with_changes(trained: Checkpoint, changes: dict[str, Tensor | None]) -> dict[str, Any]:
    """The state dict under its stored keys, in their order. `changes` has today's keys, and None removes an entry.

    A flag that an old file lacks goes in ahead of its layer's weight.
    """
    key_by_stored_key = {stored_key: key for key, stored_key in trained.stored_keys.items()}
    layer_by_weight_key = {layer + "op.weight": layer for layer in trained.layers}
    state: dict[str, Any] = OrderedDict()
    for stored_key, stored_value in trained.stored.items():
        key = key_by_stored_key.get(stored_key, "")  # a second set of weights has none, and stays as it is
        layer = layer_by_weight_key.get(key)
        if layer is not None:
            last_two_parts = ".".join(stored_key.split(".")[-2:])  # op.weight, or in old files conv2d.weight
            stored_prefix = stored_key.removesuffix(last_two_parts)
            for flag in weights.FLAGS:
                if layer + flag in changes and layer + flag not in trained.state:
                    state[stored_prefix + flag] = changes[layer + flag]
        value = changes.get(key, stored_value)
        if value is not None:
            state[stored_key] = value
    return state


def _layers_with_mode_flags(trained: Checkpoint) -> list[str]:
    """These include layers without weights, such as pooling."""
    flag = "adjust_output_shift"
    layers = [key.removesuffix(flag) for key in trained.state if key.endswith(flag)]
    return [layer for layer in layers if layer + "quantize_activation" in trained.state]


def _quantized_state(
    trained: Checkpoint, options: Options, model: nn.Module | None
) -> tuple[dict[str, Any], list[LayerReport]]:
    modules = _modules(model)
    changes: dict[str, Tensor | None] = {}
    reports = []
    layers_on_chip = _layers_with_mode_flags(trained)
    for layer in trained.layers:
        traits = _traits(trained, layer, modules.get(layer), options)
        values, bits, shift = quantize_layer(trained, layer, options, traits)
        reports.append(LayerReport(label(layer[:-1]), bits, int(shift), values.clipped))
        changes |= {key: None for key in trained.state if key.startswith(layer + "bn.")}
        changes[layer + "op.weight"] = values.weight
        changes[layer + "op.bias"] = values.bias
        if traits.in_software:
            continue
        layers_on_chip.append(layer)
        changes[layer + "output_shift"] = torch.tensor([shift])
        if trained.flag(layer, "weight_bits") != bits:
            changes[layer + "weight_bits"] = torch.tensor([bits])
        if values.bias is not None:
            changes[layer + "bias_bits"] = torch.tensor([float(bits)])
    for layer in layers_on_chip:
        changes[layer + "quantize_activation"] = torch.ones(1)
        changes[layer + "adjust_output_shift"] = torch.zeros(1)
    return _with_changes(trained, changes), reports


def quantize_model(model: nn.Module, path: Path) -> None:
    """Fold and quantize a model that holds a trained checkpoint, in place."""
    weights.untie(model)
    own_state: dict[str, Tensor] = {}
    for prefix, module in _modules(model).items():
        own_state |= {prefix + key: value for key, value in module.state_dict().items()}
    trained = Checkpoint(path, own_state, own_state, own_state, stored_keys={key: key for key in own_state})
    state, _ = _quantized_state(trained, Options(), model)
    for layer in weighted_layers(model).values():
        if "bn" in layer._modules:
            layer._modules["bn"] = None
    model.load_state_dict(state, strict=False)


def _warn_of_losses(trained: Checkpoint, options: Options) -> None:
    if trained.plain_layers:
        warn(
            f"{trained.path}: {listing(trained.plain_layers)}: a plain torch layer, which the chip does not run, so "
            "its weights are left as they are. If the deployed network needs it, use the ai8x layer in its place and "
            "train again, or give the model to bittrue convert."
        )
    if options.method == DEFAULT_METHOD and trained.layers_without_qat:
        warn(
            f"{trained.path}: {listing(trained.layers_without_qat)} had no quantization-aware training, so the "
            "activations may not fit the chip's range, which can cost most of the accuracy. Add --model MODEL.py "
            "--calibration X.npy (model= and calibration= in Python), or train on after bittrue.prepare_qat."
        )
    if options.weight_bits:
        agreeing = (0, options.weight_bits)
        others = [layer[:-1] for layer in trained.layers if trained.flag(layer, "weight_bits") not in agreeing]
        if others:
            warn(
                f"{listing(others)}: trained for other weight bits than {options.weight_bits}, so accuracy will differ."
            )
    if options.method != DEFAULT_METHOD:
        qat_flags = ("activation_threshold", "adjust_output_shift")
        if any(trained.flag(layer, flag) for layer in trained.layers for flag in qat_flags):
            warn(
                f"{trained.path}: had quantization-aware training, whose shifts {options.method} ignores. "
                "Use the default method."
            )


def _name_for_generator(content: dict[str, Any], arch: str | None, model: nn.Module | None) -> None:
    """The vendor's code generator needs an epoch, and an arch that is the description's."""
    content.setdefault("epoch", 0)
    factory_name = None if model is None else vars(model).get(FACTORY_NAME)
    arch = arch or content.get("arch") or factory_name
    if arch:
        content["arch"] = arch
    else:
        content["arch"] = content[MADE_UP_ARCH] = "network" if model is None else type(model).__name__.lower()


def require_trained(trained: Checkpoint) -> None:
    trained.require_finite()
    if not trained.layers:
        raise InputError(
            f"{trained.path}: holds no chip layer's weights. For a plain torch model, use bittrue convert."
        )
    if trained.is_quantized:
        raise InputError(f"{trained.path}: is quantized already, and quantizing twice would ruin it. Use it as it is.")


def _require_layers_in(model: nn.Module, trained: Checkpoint) -> None:
    modules = _modules(model)
    missing = [layer[:-1] for layer in trained.layers if layer not in modules]
    if missing:
        raise InputError(f"{trained.path}: has {listing(missing)}, which the model lacks. Is it of this architecture?")


def _extras(stored_extras: Any, options: Options) -> dict[str, Any]:
    """The trained checkpoint's extras, and how it was quantized."""
    extras = dict(stored_extras) if isinstance(stored_extras, dict) else {}
    extras["clipping_method"] = options.method
    if "device" in extras:
        extras[_MADE_BY_QUANTIZE] = True
    if options.calibrates:  # for `as_made`
        budget = options.max_weight_bytes
        extras["calibration"] = {"max_weight_bytes": int(budget) if budget else None}
    return extras


def quantize(trained: Checkpoint, options: Options, model: nn.Module | None = None) -> Quantization:
    """`model` is needed only for what a checkpoint does not record: each `eps`, and which weights are transposed."""
    require_trained(trained)
    if model is None:
        _require_foldable_without_model(trained, options)
    else:
        _require_layers_in(model, trained)
    state, reports = _quantized_state(trained, options, model)
    _warn_of_losses(trained, options)

    is_bare_state_dict = trained.content is trained.stored
    content = {"state_dict": state} if is_bare_state_dict else trained.content_with(state)
    content["extras"] = _extras(content.get("extras"), options)
    _name_for_generator(content, options.arch, model)
    return Quantization(content, options.method, reports)


def is_result_of_quantize(checkpoint: Checkpoint) -> bool:
    """Whether bittrue's or the vendor's quantizer made it, so that it can be made again from a trained checkpoint.

    The checkpoints of `convert` and `describe` may hold weights that exist nowhere else. They are told by the device
    among their extras. Quantizing a conversion's trained checkpoint keeps that entry, so its result gets a mark.
    """
    if not checkpoint.is_quantized or checkpoint.extra("clipping_method") is None:
        return False
    return checkpoint.extra("device") is None or bool(checkpoint.extra(_MADE_BY_QUANTIZE))


def as_made(options: Options, quantized: Checkpoint) -> Options:
    """With the method and the budget that a quantized file names, unless others are asked for."""
    calibration = quantized.extra("calibration")
    if isinstance(calibration, dict):
        if not options.calibrates:
            raise InputError(
                f"{quantized.path}: was made with calibration data. Add the same --model MODEL.py --calibration X.npy."
            )
        if options.max_weight_bytes is None and options.weight_bits is None:
            with place(quantized.path):
                return replace(options, max_weight_bytes=calibration.get("max_weight_bytes"))
    method = quantized.extra("clipping_method")
    is_known_method = isinstance(method, str) and method in _FACTORS
    if is_known_method and options.clip_method is None and not options.calibrates:
        return replace(options, clip_method=method)
    return options
