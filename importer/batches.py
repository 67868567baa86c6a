"""Batches as data loaders yield them: with or without labels, for one input or several."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from bittrue.files import InputError, place
from bittrue.files.values import Arrays, as_array


def _is_label(part: Any, first: Any) -> bool:
    if not isinstance(part, Tensor | np.ndarray):
        return True
    return part.ndim < 2 or (as_array(part).dtype.kind != "f" and as_array(first).dtype.kind == "f")


def inputs_of(batch: Any, model: nn.Module) -> Sequence[Any]:
    """What is beyond the arguments that `forward` needs, or looks like labels, is labels."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    needed = max(sum(p.default is p.empty for p in named), 1)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if isinstance(batch, Mapping):
        wanted = [p.name for p in named[:needed]]
        if not wanted or any(name not in batch for name in wanted):
            raise InputError(f"it is a dict without forward's arguments {wanted} as keys. Give a tuple of the inputs.")
        return [batch[name] for name in wanted]
    has_parts = isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor | np.ndarray)
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], tuple | list) and (needed > 1 or takes_any):
        return inputs_of(batch[0], model)  # ((x, y), label)
    parts = list(batch) if has_parts else [batch]
    if len(parts) < needed:
        raise InputError(f"it has {len(parts)} input(s), and the model takes {needed}. Give a tuple of them.")
    optional = [p for p in named[needed:] if p.default is None]
    count = needed
    while (
        count < len(parts) and (takes_any or count < needed + len(optional)) and not _is_label(parts[count], parts[0])
    ):
        count += 1
    return parts[:count]


def labelled_in(batches: Iterable[Any], model: nn.Module, paired: bool = False) -> Iterator[tuple[Arrays, Any]]:
    """Each batch's inputs, and its labels or None. A lone array is one batch.

    The model's signature tells a second input from a label, unless batches of two parts are known to be `paired`.
    """
    for batch in [batches] if isinstance(batches, Tensor | np.ndarray) else batches:
        parts = batch if isinstance(batch, tuple | list) else ()
        is_pair = paired and len(parts) == 2
        with place("a batch"):
            arrays = [as_array(part) for part in inputs_of(parts[0] if is_pair else batch, model)]
        if any(array.ndim < 2 for array in arrays):
            raise InputError(f"a batch has shape {arrays[0].shape}. Give batches of inputs, or (inputs, labels) pairs.")
        if len(arrays[0]):
            is_nested = parts and isinstance(parts[0], tuple | list)
            yield arrays, next(iter(parts[1 if is_pair or is_nested else len(arrays) :]), None)


def inputs_in(batches: Iterable[Any], model: nn.Module) -> Iterator[Arrays]:
    return (arrays for arrays, _ in labelled_in(batches, model))
