"""Names for the layers of a description. Each is written into YAML without quotes, and into a checkpoint's keys."""

import re
from collections.abc import Sequence

from bittrue.exporter.description.planned_layers import PlannedLayer

_LONGEST_NAME = 80
_RESERVED = {
    *("input", "stop"),  # the generator gives these a meaning
    *("true", "false", "yes", "no", "on", "off", "null", "y", "n"),  # YAML does not read these as text
    *("_orig_mod", "module"),  # readers of checkpoints strip these prefixes
}


def safe_name(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text)[:_LONGEST_NAME].strip("_")
    is_usable = name[:1].isalpha() and name.lower() not in _RESERVED
    return name if is_usable else f"layer_{name}"


def give_unique_names(layers: Sequence[PlannedLayer]) -> None:
    """The model's own layers with weights choose first, so that they keep their names. Case does not tell two apart."""
    taken: set[str] = set()
    for layer in sorted(layers, key=lambda layer: bool(layer.why_added) or layer.op is None):
        stem = safe_name(layer.name)
        name = stem
        number = 1
        while name.lower() in taken:
            number += 1
            name = f"{stem}_{number}"
        layer.name = name
        taken.add(name.lower())
