"""An edit of a description's keys: applying it, completing it, and putting it in words.

Some keys default to a neighbour's: `in_offset` to the previous layer's `out_offset`, and `output_processors` to the
next layer's `processors`. Setting one key can therefore move another layer too, which `keys_to_write` prevents.
"""

from dataclasses import replace
from typing import Any

from bittrue.targets.max7800x.placement.masks import mask_text
from bittrue.targets.max7800x.placement.steps import Network, Step

Edit = dict[tuple[int, str], int | str | None]  # new values by the layer's index and the key; None removes the key

_MASK_KEYS = ("processors", "output_processors")
_OFFSET_KEYS = ("in_offset", "out_offset")
_INDEPENDENT_KEYS = ("processors", "out_offset")
_INHERITING_KEYS = ("output_processors", "in_offset")  # their defaults come from a neighbour's independent keys


def applied(network: Network, edit: Edit) -> Network:
    layers = list(network.description.layers)
    for (index, key), value in edit.items():
        layer = layers[index]
        fields: dict[str, Any] = {key: value, "written": {**layer.written, key: (key, value)}}
        layers[index] = replace(layer, **fields)
    return Network(network.model, replace(network.description, layers=tuple(layers)))


def keys_to_write(network: Network, edit: Edit) -> Edit:
    """The fewest keys to write so that the edit's values hold, and every other mask and offset stays as it is."""

    def unmet(current: Network, keys: tuple[str, ...]) -> Edit:
        """Those of these keys that do not yet have their intended value in `current`."""
        missing: Edit = {}
        for original, step in zip(network.steps, current.steps):
            original_values = _effective_values(original)
            current_values = _effective_values(step)
            for key in keys:
                intended = edit.get((step.index, key), original_values[key])
                if current_values[key] != intended:
                    missing[step.index, key] = intended
        return missing

    needed = unmet(network, _INDEPENDENT_KEYS)
    for (index, key), value in edit.items():
        if key not in _MASK_KEYS + _OFFSET_KEYS:
            present = getattr(network.steps[index].layer, key)
            if (present or 0) != (value or 0):  # a missing key means the same as 0 or false
                needed[index, key] = value
    return needed | unmet(applied(network, needed), _INHERITING_KEYS)


def _effective_values(step: Step) -> dict[str, int]:
    """The masks and offsets that a layer has, whether they are written or defaults."""
    return {
        "processors": step.input_mask,
        "output_processors": step.output_mask,
        "in_offset": step.in_offset,
        "out_offset": step.out_offset,
    }


def in_words(network: Network, edit: Edit, faulty_layer: int) -> str:
    """The edit as a sentence. The message that it ends has named `faulty_layer` already."""
    clauses = []
    for (index, key), value in sorted(edit.items()):
        clause = f"remove {key}" if value is None else f"set {key}: {_value_text(key, value)}"
        if index != faulty_layer:
            layer = network.steps[index].layer
            clause += f" in layer {layer.label} (line {layer.line_of(key)})"
        clauses.append(clause)
    sentence = ", and ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _value_text(key: str, value: int | str) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int) and key in _MASK_KEYS:
        return mask_text(value)
    if isinstance(value, int) and key in _OFFSET_KEYS:
        return f"{value:#06x}"
    return str(value)
