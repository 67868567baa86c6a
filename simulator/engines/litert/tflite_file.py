"""Anyone's TFLite file, run in place of a model."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bittrue.exporter.tflite import labels
from bittrue.files import listing, place, reading
from bittrue.files.tflite.metadata import CHIP_EXPORT_ENTRY
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Array, Batch
from bittrue.graph.model import Interface, Model, Run
from bittrue.simulator.engines.file_runner import FileRunner, fits
from bittrue.simulator.engines.litert.session import IsolatedSession, Session
from bittrue.simulator.engines.threads import default_threads


def _inspect(content: bytes) -> tuple[labels.Labels | None, dict[str, int]]:
    """The labels of a file of ours, and the number of each tensor by its name."""
    network = read_network(content)
    numbers = {tensor.name: tensor.number for tensor in network.tensors}
    if CHIP_EXPORT_ENTRY not in network.metadata:
        return None, numbers
    return labels.Labels.decode(network.metadata[CHIP_EXPORT_ENTRY].tobytes()), numbers


def _channels_first(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return (sizes[0], sizes[-1], *sizes[1:-1]) if len(sizes) in (3, 4) else tuple(sizes)


class TFLiteFile(FileRunner):
    """Takes and gives the model's axis order, whichever the file has.

    Layers come from the optimized kernels where the outputs come from XNNPACK, which shows nothing of its insides.
    """

    runtime = "LiteRT"

    def __init__(
        self,
        content: bytes,
        name: str,
        interface: Interface | None,
        kernels: str = "XNNPACK",
        session: type[Session | IsolatedSession] = Session,
    ) -> None:
        self.name, self._kernels, self._opaque = name, kernels, kernels == "XNNPACK"
        self._session = functools.partial(session, content, default_threads())
        with reading(name, "a TFLite model"):
            with place(name):
                self.labels, numbers = _inspect(content)
            listed = [x for x in (self.labels.layers if self.labels else {}).items() if x[1].tensor in numbers]
            self.layers = {key: x for key, x in listed if interface is None or key in interface.layer_shapes}
            self._tensors = [numbers[layer.tensor] for layer in self.layers.values()]
            self._check_inputs(interface)
        self._output_shapes = {*interface.output_shapes} if interface else set()
        if isinstance(interface, Model) and interface.has_graph:  # ahead of the tail
            self._output_shapes |= {*Model.of(interface.graph, interface.target).output_shapes}
        integral = all(np.dtype(port["dtype"]).kind == "i" for port in self._whole.outputs)
        self.left_out = self.labels.left_out if self.labels else ""
        self.stops_before_tail = self.labels is not None or integral
        ports = (*self._whole.inputs, *self._whole.outputs)
        if scaled := [port["name"] for port in ports if port["quantization"] not in ((0, 0), (1, 0))]:
            self.notes = (f"The scale and zero point of {listing(scaled)} are ignored: stored integers count.",)

    @functools.cached_property
    def _whole(self) -> Session | IsolatedSession:
        return self._session(self._kernels, bool(self.layers) and not self._opaque)

    @functools.cached_property
    def _opened(self) -> Session | IsolatedSession:
        return self._session("optimized", True)

    def _check_inputs(self, interface: Interface | None) -> None:
        ports = self._whole.inputs
        sizes = [[int(size) if size > 0 else None for size in port["shape_signature"]] for port in ports]
        listed = self.labels.channels_last if self.labels else ()
        self._moved = [f"input{index}" in listed for index in range(len(ports))]
        if self.labels is None and interface and len(ports) == len(shapes := interface.input_shapes):
            self._moved = [not fits(x, shape) and fits(_channels_first(x), shape) for x, shape in zip(sizes, shapes)]
        seen = [_channels_first(x) if moved else x for x, moved in zip(sizes, self._moved)]
        self.accept([(port["dtype"], x) for port, x in zip(ports, seen)], interface)

    def _in_model_order(self, index: int, y: Array) -> Array:
        if self.labels is not None:
            moved = f"output{index}" in self.labels.channels_last
        else:
            known = y.shape[1:] in self._output_shapes
            moved = _channels_first(y.shape)[1:] in self._output_shapes and (any(self._moved) or not known)
        return np.moveaxis(y, -1, 1) if moved and y.ndim > 2 else y

    def compute(self, batch: Batch, layers: bool) -> Run:
        ports, count, tensors = self._whole.inputs, len(self._whole.outputs), self._tensors if layers else ()
        moved = (np.moveaxis(x, 1, -1) if is_last else x for x, is_last in zip(batch, self._moved))
        feed = [np.ascontiguousarray(x, port["dtype"]) for x, port in zip(moved, ports)]
        found = self._whole.run(feed, () if self._opaque else tensors)
        stored = (self._opened.run(feed, tensors) if self._opaque and tensors else found)[count:]
        named = {
            name: y.reshape(len(y), *(x.shape[axis] for axis in x.order)).transpose(0, *np.argsort(x.order) + 1)
            for (name, x), y in zip(self.layers.items(), stored)
        }
        return Run([self._in_model_order(index, y) for index, y in enumerate(found[:count])], named)
