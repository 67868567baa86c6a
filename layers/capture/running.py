"""Running a captured module in torch: as simulate mode, or as the host that takes over from another engine."""

import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bittrue.files.values import Batch
from bittrue.graph import interpreter
from bittrue.graph.graph import Graph
from bittrue.graph.ops import Int64Array, Shape
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.tracing import Compute, Interceptor, intercepted, tensors_in

Arrays = list[NDArray[Any]]
_ONE_AT_A_TIME = threading.RLock()  # interception patches the module, and torch's thread count is process-wide
_FIRST_PROCESS = os.getpid()


def _new_lock() -> None:
    """A fork copies the lock, and not the thread that may hold it."""
    global _ONE_AT_A_TIME
    _ONE_AT_A_TIME = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


@dataclass(frozen=True)
class Run:
    """What a network computes for a batch."""

    outputs: Arrays  # final scale included
    layers: dict[str, NDArray[Any]] = field(default_factory=dict)  # the chip's integers


class Interface(Protocol):
    """What a file must have in common with a captured model or a golden set, to be run in its place."""

    @property
    def input_shapes(self) -> tuple[Shape, ...]: ...
    @property
    def output_shapes(self) -> set[Shape]: ...
    @property
    def layer_names(self) -> list[str]: ...


def join(runs: list[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    outputs = [np.concatenate(parts) for parts in zip(*(run.outputs for run in runs))]
    return Run(outputs, {name: np.concatenate([run.layers[name] for run in runs]) for name in runs[0].layers})


def split(batch: Batch, rows: int) -> Iterator[Batch]:
    return (tuple(x[at : at + rows] for x in batch) for at in range(0, len(batch[0]), rows))


def rows_within(captured: Captured, values: int, every_layer: bool = False) -> int:
    """How many inputs keep the largest layer, or all the layers together, within so many values."""
    sizes = [math.prod(step.outputs[0].shape[1:]) for step in captured.trace.layer_steps]
    sizes.append(sum(map(math.prod, captured.input_shapes)))
    return max(1, values // (sum(sizes) if every_layer else max(sizes)))


def layer_dtype(captured: Captured, name: str) -> type[np.generic]:
    if not captured.has_graph:
        return np.float64  # glue of unknown meaning may feed it anything
    return np.int8 if captured.graph.values[name].is_byte else np.int32


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """In a forked process there is one thread: OpenMP would wait for ever for those of the parent."""
    before, count = torch.get_num_threads(), count if os.getpid() == _FIRST_PROCESS else 1
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _call(captured: Captured, batch: Batch, interceptor: Interceptor) -> Arrays:
    """A lone input is run twice over if the model squeezes: at batch size 1 that may drop the batch axis."""
    doubled = len(batch[0]) == 1 and captured.trace.squeezes_batch_axis
    inputs = [torch.from_numpy((np.repeat(x, 2, 0) if doubled else x).astype(np.float32)) for x in batch]
    with torch.no_grad(), intercepted(captured.module, interceptor):
        outputs = [y.detach().numpy() for y in tensors_in(captured.module(*inputs))]
    return [y[:1] if doubled and y.shape[:1] == (2,) else y for y in outputs]


def simulate_some(captured: Captured, batch: Batch, layers: Sequence[str], threads: int) -> Run:
    """For a piece of a batch: these layers, and the outputs unless the host has a part in them."""
    run = simulate(captured, batch, bool(layers), threads)
    return Run([] if captured.has_tail else run.outputs, {name: run.layers[name] for name in layers})


def simulate(captured: Captured, batch: Batch, layers: bool = False, threads: int | None = None) -> Run:
    kept = {}

    def watch(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        y = compute(*operands)
        if layers:
            integers = y[: len(batch[0]) if captured.has_graph else None].numpy()
            kept[name] = (integers / 2.0**layer.exponent if layer.exponent else integers).astype(
                layer_dtype(captured, name)
            )
        return y

    with _ONE_AT_A_TIME, torch_threads(threads):
        return Run(_call(captured, batch, watch), kept)


def host_inputs(captured: Captured) -> list[str]:
    """The layers whose results the module's outputs are made from."""
    return [step.name for step in captured.trace.upstream(captured.trace.outputs, through_layers=False) if step.layer]


def finish_on_host(captured: Captured, batch: Batch, layers: Mapping[str, NDArray[Any]]) -> Arrays:
    """The module's outputs, given the results of its `host_inputs`. No chip layer is computed."""
    shapes = {step.name: step.outputs[0].shape[1:] for step in captured.trace.layer_steps}

    def look_up(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        shape = (len(operands[0]), *shapes[name])
        if name not in layers:
            return torch.from_numpy(np.zeros(shape, np.float32))  # untouched pages cost nothing
        dtype = np.float64 if layer.needs_float64 else np.float32
        return torch.from_numpy(np.broadcast_to(layers[name], shape).astype(dtype, order="C")) * 2.0**layer.exponent

    with _ONE_AT_A_TIME, torch_threads(None):
        return _call(captured, batch, look_up)


def with_glue(graph: Graph, batch: Batch, run: Run) -> dict[str, Int64Array]:
    """The inputs, simulate mode's layers, and what the graph's glue makes of them."""
    tensors = {name: x.astype(np.int64) for name, x in (*zip(graph.inputs, batch), *run.layers.items())}
    for node in graph.nodes:
        if node.layer is None:
            tensors[node.name] = interpreter.evaluate(node.op, *(tensors[name] for name in node.inputs))
    return tensors


def before_tail(captured: Captured, batch: Batch, run: Run) -> Arrays:
    """What a file that stops before the host's tail returns."""
    tensors = with_glue(captured.graph, batch, run)
    return [tensors[output.tensor] * 2.0**output.exponent for output in captured.graph.outputs]
