"""Running a captured module in torch: as simulate mode, or as the host that takes over from another engine."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from bittrue.files.values import Array, Arrays, Batch
from bittrue.graph.model import Run
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture.tracing import Compute, Interceptor, Trace, intercepted, tensors_in

_ONE_AT_A_TIME = threading.RLock()  # interception patches the module, and torch's thread count is process-wide
_FIRST_PROCESS = os.getpid()


def _new_lock() -> None:
    """A fork copies the lock, and not the thread that may hold it."""
    global _ONE_AT_A_TIME
    _ONE_AT_A_TIME = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """In a forked process there is one thread: OpenMP would wait for ever for those of the parent."""
    if os.getpid() != _FIRST_PROCESS:
        count = 1
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _call(module: nn.Module, trace: Trace, batch: Batch, interceptor: Interceptor) -> Arrays:
    """A lone input is run twice over if the model squeezes: at batch size 1 that may drop the batch axis."""
    doubled = len(batch[0]) == 1 and trace.squeezes_batch_axis
    inputs = [torch.from_numpy((np.repeat(x, 2, 0) if doubled else x).astype(np.float32)) for x in batch]
    with torch.no_grad(), intercepted(module, interceptor):
        outputs = [y.detach().numpy() for y in tensors_in(module(*inputs))]
    return [y[:1] if doubled and y.shape[:1] == (2,) else y for y in outputs]


def simulate(
    module: nn.Module, trace: Trace, batch: Batch, dtypes: Mapping[str, DTypeLike], by_row: bool, threads: int | None
) -> Run:
    """Run the module in simulate mode. If `dtypes` gives types for layers, the result has each layer's integers too.

    `by_row` says that each layer's result has one row for each input.
    """
    kept = {}

    def watch(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        y = compute(*operands)
        if dtypes:
            integers = (y[: len(batch[0])] if by_row else y).numpy()
            if layer.exponent:
                integers = integers / 2.0**layer.exponent
            kept[name] = integers.astype(dtypes.get(name, float))
        return y

    with _ONE_AT_A_TIME, torch_threads(threads):
        return Run(_call(module, trace, batch, watch), kept)


def finish_on_host(module: nn.Module, trace: Trace, batch: Batch, layers: Mapping[str, Array]) -> Arrays:
    """The module's outputs, given the results of the layers that they are made from. No chip layer is computed."""
    shapes = {step.name: step.outputs[0].shape[1:] for step in trace.layer_steps}

    def look_up(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        shape = (len(operands[0]), *shapes[name])
        if name not in layers:
            return torch.from_numpy(np.zeros(shape, np.float32))  # untouched pages cost nothing
        dtype = np.float64 if layer.needs_float64 else np.float32
        return torch.from_numpy(np.broadcast_to(layers[name], shape).astype(dtype, order="C")) * 2.0**layer.exponent

    with _ONE_AT_A_TIME, torch_threads(None):
        return _call(module, trace, batch, look_up)
