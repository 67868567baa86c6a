"""Batches as data loaders yield them: with or without labels, for one input or several."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from bittrue.graph.errors import InputError
from bittrue.importer.values import as_arrays


def _input_count(model: nn.Module) -> int:
    parameters = inspect.signature(model.forward).parameters.values()
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) or 1


def inputs_in(batches: Iterable[Any], model: nn.Module) -> Iterator[list[NDArray[Any]]]:
    """Each batch's inputs. The model's signature tells a second input from a label. A lone array is one batch."""
    count = _input_count(model)
    for batch in [batches] if isinstance(batches, torch.Tensor | np.ndarray) else batches:
        if isinstance(batch, tuple | list) and batch:
            batch = tuple(batch[0] if isinstance(batch[0], tuple | list) else batch[:count])
        arrays = as_arrays(batch)
        if any(array.ndim < 2 for array in arrays):
            raise InputError(f"a batch has shape {arrays[0].shape}. Give batches of inputs, or (inputs, labels) pairs.")
        if len(arrays[0]):
            yield arrays
