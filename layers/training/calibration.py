"""The ai8x interface's steps from a float model to the start of quantization-aware training."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from bittrue.files import InputError, listing
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.capture.tracing import tensors_in
from bittrue.layers.eltwise import Eltwise
from bittrue.layers.modes import unwrap
from bittrue.layers.training import distributed, scales, thresholds, wiring
from bittrue.layers.training.histogram import Histogram
from bittrue.layers.weighted import FOLD_FIRST, QuantizationAwareModule

_ATTRIBUTE = "_bittrue_calibration"
DEFAULT_Z_SCORE = 8.0


@dataclass
class _State:
    """What a model carries from `init_hist` to `apply_scales`."""

    hook: RemovableHandle | None = None
    inputs: list[tuple[torch.Size, torch.dtype]] = field(default_factory=list)

    def note_inputs(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        self.inputs = [(x.shape[1:], x.dtype) for x in tensors_in(inputs)]


def _state(model: nn.Module) -> _State | None:
    return vars(model).get(_ATTRIBUTE)


def calibrated_layers(model: nn.Module) -> dict[str, QuantizationAwareModule | Eltwise]:
    return {name: x for name, x in chip_layers(model).items() if isinstance(x, QuantizationAwareModule | Eltwise)}


def _require_folded(layers: Mapping[str, ChipLayer]) -> None:
    if unfolded := [label(name) for name, layer in layers.items() if getattr(layer, "bn", None) is not None]:
        raise InputError(f"{listing(unfolded)}: the batch normalization is not folded yet. {FOLD_FIRST}")


def _already_calibrated() -> InputError:
    return InputError("the model is calibrated already, and its biases are rescaled. Train on, or use the float model.")


def init_hist(model: nn.Module) -> None:
    """Start to collect a histogram of each layer's outputs. Its size does not grow with the data."""
    model = unwrap(model)
    layers = calibrated_layers(model)
    if any(layer.setting.simulate for layer in layers.values()):
        raise InputError(
            "the model is in simulate mode. Calibrate one that was built after set_device(..., simulate=False)."
        )
    if _state(model) is None and any(layer.activation_threshold or layer.exponent for layer in layers.values()):
        raise _already_calibrated()
    release_hist(model)
    vars(model)[_ATTRIBUTE] = state = _State()
    state.hook = model.register_forward_pre_hook(state.note_inputs)
    for name, layer in layers.items():
        layer.activation_threshold.data.zero_()
        thresholds.register_hist_hooks(layer)
        vars(layer)["_bittrue_name"] = label(name)


def stat_collect(train_loader: Iterable[Any], model: nn.Module, args: Any) -> None:
    """Run the `(inputs, labels)` batches through the model, in evaluation mode, on `args.device`."""
    model.eval()
    with torch.no_grad():
        for inputs, *_ in track(
            train_loader, "Calibrating", console=Console(stderr=True), disable=not sys.stderr.isatty()
        ):
            unwrap(model)(*(x.to(args.device) for x in tensors_in(inputs)))


def init_threshold(model: nn.Module, outlier_removal_z_score: float = DEFAULT_Z_SCORE) -> None:
    """Set each layer's threshold from its histogram. Under `torch.distributed`, from those of all processes."""
    model = unwrap(model)
    state = _state(model) or _State()
    layers = calibrated_layers(model)
    collected = {name: thresholds.collected(layer) for name, layer in layers.items()}
    own = {name: histogram for name, histogram in collected.items() if histogram is not None}
    if not own:
        raise InputError("there are no histograms. Call init_hist, and run some batches, first.")
    merged = {name: Histogram() for name in own}
    for histograms, inputs in distributed.from_every_rank((own, state.inputs)):
        state.inputs = state.inputs or inputs  # this process may have had no data
        for name, histogram in histograms.items():
            merged[name].merge(histogram)
    if not any(histogram.counts.any() for histogram in merged.values()):
        raise InputError("no data has passed through a chip layer since init_hist. Give at least one batch.")
    for name in (name for name in own if merged[name].counts.any()):
        thresholds.start_from(layers[name], merged[name], outlier_removal_z_score)
        thresholds.calc_threshold(layers[name])


def release_hist(model: nn.Module) -> None:
    """Stop collecting."""
    if (state := _state(unwrap(model))) and state.hook:
        state.hook.remove()
        state.hook = None
    for layer in calibrated_layers(model).values():
        thresholds.release_hist_hooks(layer)


def apply_scales(model: nn.Module) -> None:
    """Make the thresholds relative to each layer's input, keeping the float function, and set the final scales."""
    model = unwrap(model)
    state = _state(model)
    _require_folded(chip_layers(model))
    if state is None and any(layer.exponent for layer in chip_layers(model).values()):
        raise _already_calibrated()
    release_hist(model)
    modes = {module: module.training for module in model.modules()}
    try:
        device = next(model.parameters()).device
        example = [
            torch.zeros(2, *shape, dtype=dtype, device=device) for shape, dtype in (state.inputs if state else ())
        ]
        found = wiring.from_run(model.eval(), example) if example else wiring.from_code(model.eval())
    finally:
        for module, training in modes.items():
            module.training = training
    scales.apply(model, found)
    vars(model).pop(_ATTRIBUTE, None)
    for layer in calibrated_layers(model).values():
        thresholds.forget(layer)


def pre_qat(model: nn.Module, train_loader: Iterable[Any], args: Any, qat_policy: Mapping[str, Any]) -> None:
    """All of the above, in order."""
    _require_folded(chip_layers(model))
    init_hist(model)
    try:
        stat_collect(train_loader, model, args)
        init_threshold(model, qat_policy.get("outlier_removal_z_score", DEFAULT_Z_SCORE))
    finally:
        release_hist(model)
    apply_scales(model)


def require_own(model: nn.Module, optimizer: Optimizer) -> None:
    if set(model.parameters()).isdisjoint(x for group in optimizer.param_groups for x in group["params"]):
        raise InputError("the optimizer holds none of the model's parameters. Is it that of a copy?")


def update_optimizer(m: nn.Module, optimizer: Optimizer) -> Optimizer:
    """Drop the parameters that folding removed. The groups, each parameter's state and any scheduler stay valid."""
    require_own(m, optimizer)
    present = set(m.parameters())
    for group in optimizer.param_groups:
        kept = [parameter in present for parameter in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = [entry for entry, keep in zip(group[key], kept) if keep]
    for parameter in [parameter for parameter in optimizer.state if parameter not in present]:
        del optimizer.state[parameter]
    return optimizer
