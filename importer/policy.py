"""A policy for quantization-aware training, from a dict or a YAML file, checked against the model."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from bittrue.files import InputError, PathLike, place, suggest
from bittrue.files.yaml_file import read_yaml
from bittrue.layers.base import chip_layers
from bittrue.layers.training.calibration import DEFAULT_Z_SCORE
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.targets.max7800x.devices import WIDTHS

Rules = Mapping[str, tuple[Callable[[Any], bool], str]]

_LAYER_RULES: Rules = {
    "weight_bits": (lambda x: type(x) is int and x in WIDTHS, "1, 2, 4 or 8"),
    "shift_quantile": (lambda x: isinstance(x, int | float) and 0 < x <= 1, "a number above 0, up to 1"),
}
_RULES: Rules = {
    **_LAYER_RULES,
    "start_epoch": (lambda x: type(x) is int and x >= 0, "a whole number"),
    "outlier_removal_z_score": (lambda x: isinstance(x, int | float) and x > 0, "a number above 0"),
    "overrides": (lambda x: x is None or isinstance(x, Mapping), "a mapping from modules' names to their settings"),
}
_DEFAULTS = {"weight_bits": 8, "shift_quantile": 1.0, "outlier_removal_z_score": DEFAULT_Z_SCORE}


def _where(settings: Any, key: Any) -> str:
    line = getattr(settings, "lines", {}).get(key)
    return f"line {line}: " if line else ""


def _check(settings: Any, rules: Rules) -> None:
    if not isinstance(settings, Mapping):
        raise InputError(f"is a {type(settings).__name__}, where keys and values belong, such as 'weight_bits: 8'.")
    for key, value in settings.items():
        if key not in rules:
            raise InputError(f"{_where(settings, key)}unknown key '{key}'. {suggest(key, rules)}")
        if not rules[key][0](value):
            raise InputError(f"{_where(settings, key)}{key} is {value!r}, and it must be {rules[key][1]}.")


def read_policy(policy: Mapping[str, Any] | PathLike, model: nn.Module) -> dict[str, Any]:
    settings = policy if isinstance(policy, Mapping) else read_yaml(policy, "policy")
    layers = [name for name, layer in chip_layers(model).items() if isinstance(layer, QuantizationAwareModule)]
    with place("the policy" if isinstance(policy, Mapping) else policy):
        _check(settings, _RULES)
        overrides = settings.get("overrides") or {}
        for name, own in overrides.items():
            if str(name) not in layers:
                raise InputError(
                    f"{_where(overrides, name)}the override '{name}' matches no layer. {suggest(name, layers)}"
                )
            with place(f"the override '{name}'"):
                _check(own, _LAYER_RULES)
    return {**_DEFAULTS, **settings, "overrides": {str(name): own for name, own in overrides.items()}}
