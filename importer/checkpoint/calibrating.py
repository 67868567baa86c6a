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
_ROWS = 64  # of a batch
# The size of the selection that bits are chosen on
_FEWEST_KEPT = 4
_MOST_KEPT = 256
_MOST_KEPT_VALUES = 2**19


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
    new_state = model.state_dict()
    # The batch normalization of every chip layer has been folded.
    layers = [key.removesuffix("op.weight") for key in new_state if f".{key}".endswith(".op.weight")]
    folded_prefixes = tuple(layer + "bn." for layer in layers)
    old_state = weights.own_state(model, trained)
    state = OrderedDict((key, value) for key, value in old_state.items() if not key.startswith(folded_prefixes))
    state.update(new_state)
    return as_checkpoint(trained.content_with(state), trained.path)


def _in_training_range(x: Array) -> Tensor:
    with place("the calibration data"):
        if not np.isfinite(x).all():
            raise InputError("holds NaN or infinity. Check how it was prepared.")
        floats = x if x.dtype.kind == "f" else to_chip(x) / 128
        return torch.tensor(np.ascontiguousarray(floats, np.float32))


class Data:
    """Batches in training's range. They are read once, and a bounded, seeded selection of their inputs is kept."""

    def __init__(self, batches: Iterable[Any], model: nn.Module) -> None:
        if isinstance(batches, str) or not isinstance(batches, Iterable):
            raise InputError(f"calibration is a {type(batches).__name__}. Give an array of inputs, or batches of them.")
        self._batches = inputs_in(batches, model)
        self._kept: list[Inputs] = []  # single inputs, without a batch axis
        self._seen_count = 0
        self._random = random.Random(0)

    def __iter__(self) -> Iterator[Inputs]:
        for arrays in self._batches:
            sizes = [len(array) for array in arrays]
            if len(set(sizes)) > 1:
                raise InputError(f"a batch has {listing(sizes)} of its inputs. Give as many of each.")
            for start in range(0, sizes[0], _ROWS):
                batch = tuple(_in_training_range(array[start : start + _ROWS]) for array in arrays)
                for single in zip(*batch):
                    self._sample(single)
                yield batch
        if not self._seen_count:
            raise InputError("the calibration data is empty. Give at least one batch of inputs.")

    def _sample(self, single: Inputs) -> None:
        """Reservoir sampling: every input has the same chance to be kept, since data is often sorted by class."""
        self._seen_count += 1
        value_count = max(1, sum(tensor.numel() for tensor in single))
        capacity = min(_MOST_KEPT, max(_FEWEST_KEPT, _MOST_KEPT_VALUES // value_count))
        if len(self._kept) < capacity:
            self._kept.append(tuple(tensor.clone() for tensor in single))
            return
        index = self._random.randrange(self._seen_count)
        if index < len(self._kept):
            self._kept[index] = tuple(tensor.clone() for tensor in single)

    def selection(self) -> list[Inputs]:
        """The kept inputs, as batches. The data is read now, if it has not been."""
        if not self._seen_count:
            for _ in self:
                pass
        by_shapes: dict[tuple[torch.Size, ...], list[Inputs]] = {}
        for single in self._kept:
            shapes = tuple(tensor.shape for tensor in single)
            by_shapes.setdefault(shapes, []).append(single)
        batches: list[Inputs] = []
        for singles in by_shapes.values():
            pieces_by_input = [torch.stack(tensors).split(_ROWS) for tensors in zip(*singles)]
            batches += zip(*pieces_by_input)
        return batches
