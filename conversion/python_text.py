"""Pieces of Python source: safe names for layers, and calls written as expressions."""

import itertools
import keyword
import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from bittrue.layers.capture.graph_module import Call

# A layer cannot be named after an attribute of a module, nor after a word that has a meaning in a checkpoint's keys.
_RESERVED = frozenset([*dir(nn.Module()), "module", "op", "bn", "encoding"])
# In a network description, these would not be read as the name of a layer.
_YAML_WORDS = ("input", "stop", "true", "false", "yes", "no", "on", "off", "null", "y", "n")
_LONGEST_NAME = 60


def identifier(wanted: str, taken: set[str]) -> str:
    """A layer name like `wanted` that is not in `taken`, to which it is added in lower case.

    Users' names end up in source text, so only plain letters and digits are kept.
    """
    stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:_LONGEST_NAME]
    if not stem[:1].isalpha():
        stem = f"layer{stem}"
    elif keyword.iskeyword(stem) or stem in _RESERVED or stem.lower() in _YAML_WORDS:
        stem = f"layer_{stem}"
    name = stem
    numbers = itertools.count(2)
    while name.lower() in taken:
        name = f"{stem}_{next(numbers)}"
    taken.add(name.lower())
    return name


def _index_text(index: Any) -> str:
    """An index as it is written between square brackets, such as `2:8:2`."""
    if not isinstance(index, slice):
        return repr(index)
    bounds = f"{index.start or ''}:{index.stop or ''}"
    return f"{bounds}:{index.step}" if (index.step or 1) > 1 else bounds


def expression(call: Call, operands: Sequence[str] = ()) -> str:
    """The call as source text, applied to the variables `operands`."""
    if call.function == "operator.getitem":
        return f"{operands[0]}[{', '.join(map(_index_text, call.args[0]))}]"
    arguments = [f"[{', '.join(operands)}]"] if call.takes_list else list(operands)
    arguments += map(repr, call.args)
    # A chip layer's three arguments about bits are abbreviated by `bits`, which the generated model file defines.
    for key, value in call.kwargs.items():
        if not key.endswith(("_bits", "_activation")):
            arguments.append(f"{key}={value!r}")
    if "weight_bits" in call.kwargs:
        arguments.append(f"**bits({call.kwargs['weight_bits']})")
    return f"{call.function}({', '.join(arguments)})"


def function_names(calls: Sequence[Call]) -> list[str]:
    """Without their namespaces: `softmax` for `F.softmax`."""
    return [call.name for call in calls]
