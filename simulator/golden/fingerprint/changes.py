"""The differences between two fingerprints of a model's layers."""

from collections.abc import Iterator
from typing import Any

from bittrue.simulator.compare.results import Change

Fingerprint = dict[str, dict[str, Any]]  # by layer, then by parameter
_HASHED = ("weight", "bias", "parameters")  # their values are checksums, which would tell the user nothing


def _parameter_changes(layer: str, before: dict[str, Any], now: dict[str, Any]) -> Iterator[Change]:
    for parameter in now | before:
        if before.get(parameter) == now.get(parameter):
            continue
        text = f"{layer}: {parameter} changed"
        if parameter not in _HASHED:
            text += f" from {before.get(parameter)} to {now.get(parameter)}"
        yield Change("parameter", parameter, text, layer)


def layer_changes(recorded: Fingerprint, current: Fingerprint) -> Iterator[Change]:
    for layer, now in current.items():
        if layer in recorded:
            yield from _parameter_changes(layer, recorded[layer], now)
        else:
            yield Change("parameter", "layer", f"{layer}: the layer is new", layer)
    for layer in recorded:
        if layer not in current:
            yield Change("parameter", "layer", f"{layer}: the layer is gone", layer)
