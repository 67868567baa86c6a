"""A user's metric: any object with torchmetrics' `update` and `compute`."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from bittrue.files import InputError, brief, values
from bittrue.files.values import Arrays
from bittrue.simulator.analysis.metrics import Metrics, Score, Scoring


@contextmanager
def _blamed(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{what} raised {type(error).__name__}: {brief(error).rstrip('.')}. {remedy}") from error


def _is_metric(metric: Any) -> bool:
    return not isinstance(metric, type) and all(callable(getattr(metric, x, None)) for x in ("update", "compute"))


def instances(metric: Any, count: int) -> list[Any]:
    """A class or a factory is called. An object is itself the first, and the others are copies of it."""
    if _is_metric(metric) or not callable(metric):
        made = [metric]
    else:
        with _blamed("making the metric", "Give an object, or a function that makes one without arguments."):
            made = [metric() for _ in range(count)]
    if not _is_metric(made[0]):
        raise InputError(
            f"the metric is a {type(made[0]).__name__}, without the methods update and compute. "
            "Give an object that has both, or its class."
        )
    if len({*map(id, made)}) < count:  # also where a factory gives the same one each time
        with _blamed("copying the metric", "Give its class, or a function that makes a new one."):
            made[1:] = [copy.deepcopy(made[0]) for _ in range(count - 1)]
    for one in made:
        with _blamed("the metric's reset", "It is called without arguments."):
            getattr(one, "reset", lambda: None)()
    return made


def _tensors(tree: Any) -> Any:
    """Copies, since the same labels go to several metrics, which may write to them."""
    if isinstance(tree, Mapping):
        return {key: _tensors(branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_tensors, tree))
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        return torch.from_numpy(tree.astype(tree.dtype.newbyteorder("="), order="C"))
    return tree.clone() if isinstance(tree, torch.Tensor) else tree


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, branch in value.items():
            yield from _numbers(f"{name}.{key}" if name else str(key), branch)
        return
    try:
        array = values.as_array(value)
    except InputError as error:
        raise InputError(
            f"the metric's compute gives a {type(value).__name__} as '{name}'. Return a number, or a dict of numbers."
        ) from error
    yield from ((f"{name}{list(at)}" if array.size > 1 else name, float(x)) for at, x in np.ndenumerate(array))


class OwnMetric(Score):
    def __init__(self, scoring: Scoring, axis: int | None, metric: Any) -> None:
        super().__init__(scoring, axis)
        self._metric, self._name = metric, type(metric).__name__
        self.higher_is_better = getattr(metric, "higher_is_better", None) is not False

    def add(self, outputs: Arrays, labels: Any) -> None:
        # torchmetrics takes integers for classes that are chosen already, and an int8 difference would wrap.
        real = [y.astype(np.result_type(y, np.float32)) for y in (self.unfolded(outputs[0]), *outputs[1:])]
        given = "the output as a tensor" if len(real) == 1 else f"a list of the {len(real)} outputs"
        with _blamed(f"{self._name}.update", f"It is given {given}, and then the batch's labels."):
            self._metric.update(_tensors(real[0] if len(real) == 1 else real), _tensors(labels))

    def result(self) -> Metrics:
        with _blamed(f"{self._name}.compute", "It is called without arguments, after the last batch."):
            value = self._metric.compute()
        if not (numbers := dict(_numbers("" if isinstance(value, Mapping) else self._name, value))):
            raise InputError(f"{self._name}.compute gives no number. Return one, or a dict of them.")
        return numbers
