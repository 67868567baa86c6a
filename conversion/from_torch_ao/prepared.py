"""The fake quantizers and observers that torch puts into a model that it prepares for quantization."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from bittrue.conversion.from_torch.annotations import NamedModule
from bittrue.conversion.from_torch_ao.quantizer import Quantizer
from bittrue.files import InputError
from bittrue.layers.base import label

_TRIED_STEPS = 1024  # values on which a fake quantizer is compared with what was read from it


def _is_a(module: nn.Module | None, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(module).__mro__)


def is_fake_quantizer(module: nn.Module | None) -> bool:
    return _is_a(module, "FakeQuantizeBase")


def is_observer(module: nn.Module | None) -> bool:
    return _is_a(module, "ObserverBase")


def replace_all(model: nn.Module, replacement: Callable[[str, nn.Module], nn.Module], prefix: str = "") -> None:
    """Replace each fake quantizer and observer, but not those inside another. `replacement` gets its name too."""
    for name, child in model._modules.items():
        if child is None:
            continue
        if is_fake_quantizer(child) or is_observer(child):
            model._modules[name] = replacement(prefix + name, child)
        else:
            replace_all(child, replacement, f"{prefix}{name}.")


def _observer_of(module: nn.Module) -> Any:
    """torch's classes have no common type, so their attributes cannot be checked."""
    return module._modules.get("activation_post_process", module)


def has_seen_no_data(module: nn.Module) -> bool:
    """Whether its scale is still the initial one. A learnable or a fixed scale needs no observer."""
    observer = _observer_of(module)
    if "min_val" not in observer._buffers or isinstance(module._parameters.get("scale"), Tensor):
        return False
    was_set_by_hand = "scale" in module._buffers and bool((module.get_buffer("scale") != 1).any())
    has_range = observer.min_val.numel() > 0 and bool((observer.min_val <= observer.max_val).all())
    return not (has_range or was_set_by_hand)


def freeze(fake_quantizer: nn.Module) -> None:
    """Keep its scale from following the data. A learnable one has a flag of its own for that."""
    for name in ("observer_enabled", "static_enabled"):
        if name in fake_quantizer._buffers:
            fake_quantizer.get_buffer(name).zero_()


def _of_observer(observer: Any) -> Quantizer | None:
    """None for one that gives no scale, such as a placeholder."""
    if not hasattr(observer, "quant_min") or getattr(observer, "is_dynamic", False):
        return None
    try:
        scales, zero_points = observer.calculate_qparams()
    except Exception:
        return None
    axis = getattr(observer, "ch_axis", 0)
    return Quantizer.of(scales, zero_points, observer.quant_min, observer.quant_max, axis, rounds=False)


def _of_fake_quantizer(module: Any) -> Quantizer | None:
    """None if the module does not compute what its attributes say, as a user's own class may not."""
    try:
        if not module.fake_quant_enabled and not isinstance(module.scale, nn.Parameter):
            return _of_observer(_observer_of(module))  # some kinds update their own scale only while they round
        channel_count = module.scale.numel()
        axis = max(getattr(module, "ch_axis", 0), 0)
        shape = (*[1] * axis, channel_count, _TRIED_STEPS)
        module(torch.zeros(shape))  # some kinds settle their scale and zero point only in a call
        limits = module if isinstance(module.scale, nn.Parameter) else _observer_of(module)
        rounds = bool(module.fake_quant_enabled)
        quantizer = Quantizer.of(module.scale, module.zero_point, limits.quant_min, limits.quant_max, axis, rounds)

        span = quantizer.high - quantizer.low
        steps = torch.linspace(-span - 2, span + 2, _TRIED_STEPS).round() + 0.3  # which is no tie
        values = (quantizer.scales[:, None] * steps).reshape(shape)
        expected = quantizer.rounded(values) if rounds else values
        return quantizer if torch.allclose(module(values.clone()), expected, rtol=1e-5, atol=0) else None
    except Exception:
        return None


class StandIn(NamedModule):
    """Takes the place of a fake quantizer or an observer in the model that is read."""

    def __init__(self, name: str, module: nn.Module) -> None:
        """A fake quantizer must be frozen."""
        super().__init__(label(name))
        self.is_observer = is_observer(module)
        self.quantizer = _of_observer(module) if self.is_observer else _of_fake_quantizer(module)
        self.original = torch.clone if self.is_observer else module.forward
        scales = module.state_dict().get("scale") if self.quantizer is None else self.quantizer.scales
        if scales is not None and not torch.isfinite(scales).all():
            raise InputError(f"{name}: its scale is NaN or infinite. Training diverged: use an earlier checkpoint.")

    def forward(self, x: Tensor) -> Tensor:
        return stand_in_call(x, self)


@wrap_torch_function(lambda x, stand_in: (x,))
def stand_in_call(x: Tensor, stand_in: StandIn) -> Tensor:
    """One call, which `FloatRun` takes over."""
    result: Tensor = stand_in.original(x)
    return result
