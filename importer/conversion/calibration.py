"""Calibration batches as users have them, brought to one set of float inputs of bounded size."""

import inspect
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.graph.errors import InputError, place
from bittrue.importer import values

Samples = tuple[Tensor, ...]  # for each input of the model, all that are kept
_FEWEST, _MOST, _MOST_VALUES = 64, 2048, 2**25


def as_floats(inputs: Any) -> Tensor:
    array = values.as_array(inputs)
    tensor = torch.from_numpy(np.array(array, np.float32, order="C"))
    if not torch.isfinite(tensor).all():
        raise InputError("the input holds NaN or infinity. Check how it was prepared.")
    return tensor


def _is_label(part: Any, first: Any) -> bool:
    if not isinstance(part, Tensor | np.ndarray):
        return True
    return part.ndim < 2 or (values.as_array(part).dtype.kind != "f" and values.as_array(first).dtype.kind == "f")


def _inputs_of(batch: Any, model: nn.Module) -> Sequence[Any]:
    """What is beyond the arguments that `forward` needs, or looks like labels, is labels."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    needed = max(sum(p.default is p.empty for p in named), 1)
    if isinstance(batch, Mapping):
        wanted = [p.name for p in named[:needed]]
        if not wanted or any(name not in batch for name in wanted):
            raise InputError(f"it is a dict without forward's arguments {wanted} as keys. Give a tuple of the inputs.")
        return [batch[name] for name in wanted]
    has_parts = isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor | np.ndarray)
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], tuple | list) and needed > 1:
        return _inputs_of(batch[0], model)  # ((x, y), label)
    parts = list(batch) if has_parts else [batch]
    if len(parts) < needed:
        raise InputError(f"it has {len(parts)} input(s), and the model takes {needed}. Give a tuple of them.")
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    optional = [p for p in named[needed:] if p.default is None]
    count = needed
    while (
        count < len(parts) and (takes_any or count < needed + len(optional)) and not _is_label(parts[count], parts[0])
    ):
        count += 1
    return parts[:count]


def _batches(calibration: Any, model: nn.Module) -> Iterator[Samples]:
    if isinstance(calibration, Tensor | np.ndarray):
        calibration = [calibration]  # iterating over it would drop the batch axis
    elif isinstance(calibration, tuple) and all(isinstance(part, Tensor | np.ndarray) for part in calibration):
        needs = [p for p in inspect.signature(model.forward).parameters.values() if p.default is p.empty]
        calibration = [calibration] if len(needs) == len(calibration) > 1 else calibration
    if isinstance(calibration, str | bytes) or not (
        hasattr(calibration, "__iter__") or hasattr(calibration, "__len__")
    ):
        raise InputError(
            f"the calibration is a {type(calibration).__name__}. Give an iterable of batches, such as [x]."
        )
    shapes = None
    for index, given in enumerate(calibration):
        with place(f"calibration batch {index}"):
            batch = tuple(map(as_floats, _inputs_of(given, model)))
            found = [tuple(x.shape) for x in batch]
            if any(len(shape) < 2 or shape[0] != found[0][0] for shape in found):
                raise InputError(f"it has shapes {found}. Each input needs a batch axis, of the same size.")
            for shape in found:
                values.check_size(shape[1:])
            shapes = shapes or [shape[1:] for shape in found]
            if [shape[1:] for shape in found] != shapes:
                raise InputError(
                    f"it has shapes {found}, and the first had inputs of {shapes}. The chip takes one size."
                )
        yield batch


def gather(calibration: Any, model: nn.Module) -> Samples:
    """Read the batches once. Of many inputs, an even random choice is kept, which is the same each time."""
    kept: list[Samples] = []
    chooser, seen = random.Random(0), 0
    for batch in _batches(calibration, model):
        room = min(max(_MOST_VALUES // sum(math.prod(x.shape[1:]) for x in batch), _FEWEST), _MOST)
        for one in zip(*batch):
            seen += 1
            at = len(kept) if len(kept) < room else chooser.randrange(seen)
            if at < room:
                kept[at : at + 1] = [tuple(x.clone() for x in one)]
    if not kept:
        raise InputError("the calibration holds no input. Give some batches of real data, 64 inputs or more in all.")
    return tuple(torch.stack(column) for column in zip(*kept))


def pieces(samples: Samples, rows: int) -> Iterator[Samples]:
    return zip(*(x.split(rows) for x in samples))


def some(samples: Samples, count: int) -> Samples:
    """So many, evenly spread, and repeated if there are fewer."""
    return tuple(x[torch.linspace(0, len(x) - 1, count).round().long()] for x in samples)
