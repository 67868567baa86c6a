"""Calibration batches as users have them, brought to one set of float inputs of bounded size."""

import inspect
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files import InputError, place, values
from bittrue.graph.encoding.ports import require_indices
from bittrue.importer.batches import inputs_of

Samples = tuple[Tensor, ...]  # for each input of the model, all that are kept
_FEWEST = 64
_MOST = 2048
_MOST_VALUES = 2**25


class Calibration(NamedTuple):
    samples: Samples  # in float32
    dtypes: tuple[torch.dtype, ...]  # in which each input was given


def as_floats(inputs: Any) -> Tensor:
    array = values.as_array(inputs)
    tensor = torch.from_numpy(np.array(array, np.float32, order="C"))
    if not torch.isfinite(tensor).all():
        raise InputError("the input holds NaN or infinity. Check how it was prepared.")
    return tensor


def _dtype(inputs: Any) -> torch.dtype:
    """The type of integer or boolean inputs, and float32 for any other."""
    dtype = values.as_array(inputs).dtype
    return torch.from_numpy(np.zeros(0, dtype.name)).dtype if dtype.kind in "biu" else torch.float32


def _batches(calibration: Any, model: nn.Module) -> Iterator[Calibration]:
    if isinstance(calibration, Tensor | np.ndarray):
        calibration = [calibration]  # iterating over it would drop the batch axis
    elif isinstance(calibration, tuple) and all(isinstance(part, Tensor | np.ndarray) for part in calibration):
        needs = [p for p in inspect.signature(model.forward).parameters.values() if p.default is p.empty]
        calibration = [calibration] if len(needs) == len(calibration) > 1 else calibration
    if isinstance(calibration, bytes) or not (hasattr(calibration, "__iter__") or hasattr(calibration, "__len__")):
        raise InputError(
            f"the calibration is a {type(calibration).__name__}. Give an iterable of batches, such as [x]."
        )
    shapes = None
    for index, given in enumerate(calibration):
        with place(f"calibration batch {index}"):
            inputs = tuple(inputs_of(given, model))
            batch = tuple(map(as_floats, inputs))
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
        yield Calibration(batch, tuple(map(_dtype, inputs)))


def gather(calibration: Any, model: nn.Module) -> Calibration:
    """Read the batches once. Of many inputs, an even random choice is kept, which is the same each time."""
    kept: list[Samples] = []
    chooser = random.Random(0)
    seen = 0
    dtypes: tuple[torch.dtype, ...] = ()
    for batch, batch_dtypes in _batches(calibration, model):
        dtypes = dtypes or batch_dtypes
        room = min(max(_MOST_VALUES // sum(math.prod(x.shape[1:]) for x in batch), _FEWEST), _MOST)
        for one in zip(*batch):
            seen += 1
            at = len(kept) if len(kept) < room else chooser.randrange(seen)
            if at < room:
                kept[at : at + 1] = [tuple(x.clone() for x in one)]
    if not kept:
        raise InputError("the calibration holds no input. Give some batches of real data, 64 inputs or more in all.")
    return Calibration(tuple(torch.stack(column) for column in zip(*kept)), dtypes)


def is_placeholder(samples: Samples) -> bool:
    """Whether each input has only one value, such as zero, so that it tells nothing but its shape."""
    return all(bool(x.min() == x.max()) for x in samples)


def require_variation(samples: Samples) -> None:
    """Refuse a placeholder, such as zeros: its scales would suit no real input."""
    for index, x in enumerate(samples):
        if x.min() == x.max():
            raise InputError(
                f"input {index}: every value of the calibration is {x.max():g}, so its scales would suit no real "
                "input. Give 64 or more real inputs."
            )


def with_indices(samples: Samples, index_counts: Sequence[Tensor | None]) -> Samples:
    """The samples as the model takes them: as int64 for each input that has counts, as one of indices does."""
    typed = []
    for index, (x, counts) in enumerate(zip(samples, index_counts)):
        if counts is not None:
            with place(f"the calibration of input {index}"):
                require_indices(x.numpy(), counts.flatten().tolist())
        typed.append(x if counts is None else x.long())
    return tuple(typed)


def some(samples: Samples, count: int) -> Samples:
    """So many, evenly spread, and repeated if there are fewer."""
    return tuple(x[torch.linspace(0, len(x) - 1, count).round().long()] for x in samples)
