"""Telling two fingerprints apart."""

from collections.abc import Iterator
from typing import Any

Fingerprint = dict[str, dict[str, Any]]  # by layer, then by parameter
_HASHED = ("weight", "bias", "parameters")


def changes(recorded: Fingerprint, current: Fingerprint) -> Iterator[tuple[str, str, str]]:
    """For each difference: the layer, the parameter, and a sentence."""
    for layer, now in current.items():
        before = recorded.get(layer)
        if before is None:
            yield layer, "layer", f"{layer}: the layer is new"
            continue
        for key in dict.fromkeys([*now, *before]):
            if before.get(key) != now.get(key):
                detail = "" if key in _HASHED else f" from {before.get(key)} to {now.get(key)}"
                yield layer, key, f"{layer}: {key} changed{detail}"
    yield from ((layer, "layer", f"{layer}: the layer is gone") for layer in recorded if layer not in current)
