"""A trained checkpoint in a private copy of its model, and that model as a trained checkpoint again."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files import InputError, listing, place
from bittrue.files.values import Array, to_chip
from bittrue.importer.batches import inputs_in
from bittrue.importer.checkpoint import weights
from bittrue.importer.checkpoint.reader import Checkpoint, as_checkpoint
from bittrue.layers.capture import deploy

Inputs = tuple[Tensor, ...]  # a batch for each of the model's inputs
_ROWS, _MOST_KEPT, _MOST_KEPT_VALUES = 64, 256, 2**19


def holding(model: nn.Module, trained: Checkpoint) -> nn.Module:
    """A copy of the model, with the checkpoint's weights."""
    if not isinstance(model, nn.Module) or deploy.setting_of(model).simulate:
        raise InputError(
            "calibration needs the model as it was trained: a torch module that was built after "
            "ai8x.set_device(..., simulate=False). Give that as model=."
        )
    model = deploy.private_copy(model)
    weights.drop_folded_batchnorm(model, trained)
    if problems := weights.disagreements(model, trained):
        raise InputError(f"{trained.path}: does not fit the model: {listing(problems, 3)}. Is it of this architecture?")
    weights.untie(model)  # each layer gets a scale of its own
    weights.fill(model, trained)
    return model


def with_state_of(model: nn.Module, trained: Checkpoint) -> Checkpoint:
    """The keys stay in the checkpoint's order, in which the vendor's generator takes the weights."""
    own, old = model.state_dict(), weights.own_state(model, trained)
    folded = tuple(key.removesuffix("op.weight") + "bn." for key in own if f".{key}".endswith(".op.weight"))
    state = OrderedDict({key: x for key, x in old.items() if not key.startswith(folded)} | own)
    content = {key: state if x is trained.stored else x for key, x in trained.content.items()}
    return as_checkpoint(state if trained.content is trained.stored else content, trained.path)


def _in_training_range(x: Array) -> Tensor:
    with place("the calibration data"):
        if not np.isfinite(x).all():
            raise InputError("holds NaN or infinity. Check how it was prepared.")
        return torch.tensor(np.ascontiguousarray(x if x.dtype.kind == "f" else to_chip(x) / 128, np.float32))


class Data:
    """Batches in training's range. They are read once, and a bounded, seeded selection of their inputs is kept."""

    def __init__(self, batches: Iterable[Any], model: nn.Module) -> None:
        if isinstance(batches, str) or not isinstance(batches, Iterable):
            raise InputError(f"calibration is a {type(batches).__name__}. Give an array of inputs, or batches of them.")
        self._batches, self._kept = inputs_in(batches, model), list[Inputs]()
        self._seen, self._random = 0, random.Random(0)

    def __iter__(self) -> Iterator[Inputs]:
        for arrays in self._batches:
            if len({len(x) for x in arrays}) > 1:
                raise InputError(f"a batch has {listing(map(len, arrays))} of its inputs. Give as many of each.")
            for start in range(0, len(arrays[0]), _ROWS):
                batch = tuple(_in_training_range(x[start : start + _ROWS]) for x in arrays)
                for one in zip(*batch):
                    self._offer(one)
                yield batch
        if not self._seen:
            raise InputError("the calibration data is empty. Give at least one batch of inputs.")

    def _offer(self, one: Inputs) -> None:
        """Every input has the same chance, since data is often sorted by class."""
        self._seen += 1
        if len(self._kept) < min(_MOST_KEPT, max(4, _MOST_KEPT_VALUES // max(sum(x.numel() for x in one), 1))):
            self._kept.append(tuple(x.clone() for x in one))
        elif (index := self._random.randrange(self._seen)) < len(self._kept):
            self._kept[index] = tuple(x.clone() for x in one)

    def selection(self) -> list[Inputs]:
        for _ in self if not self._seen else ():
            pass
        by_shape: dict[object, list[Inputs]] = {}
        for one in self._kept:
            by_shape.setdefault(tuple(x.shape for x in one), []).append(one)
        return [
            batch for rows in by_shape.values() for batch in zip(*(torch.stack(x).split(_ROWS) for x in zip(*rows)))
        ]
