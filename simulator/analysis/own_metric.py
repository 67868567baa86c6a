"""A user's metric as a `Score`. It is any object with torchmetrics' `update` and `compute`.

Whatever the user's code raises is reported as an input error, with a reminder of how it is called.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from bittrue.files import InputError, brief, values
from bittrue.files.values import Arrays
from bittrue.simulator.analysis.scores import Metrics, Score, ScoreOptions


@contextmanager
def _calling_user_code(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{what} raised {type(error).__name__}: {brief(error).rstrip('.')}. {remedy}") from error


def _is_metric_object(metric: Any) -> bool:
    if isinstance(metric, type) or not (hasattr(metric, "update") and hasattr(metric, "compute")):
        return False
    return callable(metric.update) and callable(metric.compute)


def instances(metric: Any, count: int) -> list[Any]:
    """`count` separate, reset metrics. A class or a factory is called. An object is the first, and is copied."""
    if callable(metric) and not _is_metric_object(metric):
        with _calling_user_code("making the metric", "Give an object, or a function that makes one without arguments."):
            metrics = [metric() for _ in range(count)]
    else:
        metrics = [metric]
    first = metrics[0]
    if not _is_metric_object(first):
        raise InputError(
            f"the metric is a {type(first).__name__}, without the methods update and compute. "
            "Give an object that has both, or its class."
        )
    distinct_count = len({id(instance) for instance in metrics})
    if distinct_count < count:  # also where a factory gives the same object each time
        with _calling_user_code("copying the metric", "Give its class, or a function that makes a new one."):
            metrics = [first, *(copy.deepcopy(first) for _ in range(count - 1))]
    for instance in metrics:
        if hasattr(instance, "reset"):
            with _calling_user_code("the metric's reset", "It is called without arguments."):
                instance.reset()
    return metrics


def _copy_as_tensors(nested: Any) -> Any:
    """The arrays in nested lists and dicts as tensors. They are copies, since a metric may write to shared labels."""
    if isinstance(nested, Mapping):
        return {key: _copy_as_tensors(item) for key, item in nested.items()}
    if type(nested) in (list, tuple):
        return type(nested)(_copy_as_tensors(item) for item in nested)
    if isinstance(nested, np.ndarray) and nested.dtype.kind in "biuf":
        native_dtype = nested.dtype.newbyteorder("=")
        return torch.from_numpy(nested.astype(native_dtype, order="C"))
    if isinstance(nested, torch.Tensor):
        return nested.clone()
    return nested


def _named_numbers(name: str, computed: Any) -> Iterator[tuple[str, float]]:
    """Flatten what `compute` returned. A dict's entries are named `name.key`, and a vector's `name[index]`."""
    if isinstance(computed, Mapping):
        for key, item in computed.items():
            yield from _named_numbers(f"{name}.{key}" if name else str(key), item)
        return
    try:
        array = values.as_array(computed)
    except InputError as error:
        raise InputError(
            f"the metric's compute gives a {type(computed).__name__} as '{name}'. "
            "Return a number, or a dict of numbers."
        ) from error
    for index, number in np.ndenumerate(array):
        yield (f"{name}{list(index)}" if array.size > 1 else name), float(number)


class OwnMetric(Score):
    def __init__(self, options: ScoreOptions, metric: Any) -> None:
        super().__init__(options)
        self._metric = metric
        self._name = type(metric).__name__
        if hasattr(metric, "higher_is_better"):
            self.higher_is_better = metric.higher_is_better is not False  # torchmetrics has None for "not stated"

    def add(self, outputs: Arrays, labels: Any) -> None:
        outputs = [self.unfolded(outputs[0]), *outputs[1:]]
        # torchmetrics takes integers for classes that are chosen already, and an int8 difference would wrap.
        floats = [output.astype(np.result_type(output, np.float32)) for output in outputs]
        is_single = len(floats) == 1
        form = "the output as a tensor" if is_single else f"a list of the {len(floats)} outputs"
        with _calling_user_code(f"{self._name}.update", f"It is given {form}, and then the batch's labels."):
            self._metric.update(_copy_as_tensors(floats[0] if is_single else floats), _copy_as_tensors(labels))

    def result(self) -> Metrics:
        with _calling_user_code(f"{self._name}.compute", "It is called without arguments, after the last batch."):
            computed = self._metric.compute()
        prefix = "" if isinstance(computed, Mapping) else self._name
        numbers = dict(_named_numbers(prefix, computed))
        if not numbers:
            raise InputError(f"{self._name}.compute gives no number. Return one, or a dict of them.")
        return numbers
