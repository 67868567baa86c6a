"""Anyone's TFLite file, run in place of a chip's model on LiteRT.

It takes and gives the model's axis order, channels first, whichever order the file has. bittrue's own exports name
their channels-last ports in their labels. In any other file, the shapes tell.
"""

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from bittrue.exporter.tflite.labels import Labels, LayerTensor
from bittrue.files import place, reading
from bittrue.files.tflite.metadata import CHIP_EXPORT_ENTRY
from bittrue.files.tflite.model import Network
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Array, Batch, Shape
from bittrue.graph.model import Interface, Model, Run
from bittrue.graph.port_quantization import PortQuantization
from bittrue.simulator.engines.file_runner import DeclaredInput, FileRunner, Sizes, fits
from bittrue.simulator.engines.litert.isolated_session import IsolatedSession
from bittrue.simulator.engines.litert.session import Session
from bittrue.simulator.engines.threads import default_threads

Size = TypeVar("Size")


def _labels_of(network: Network) -> Labels | None:
    """None for a file that bittrue did not export."""
    if CHIP_EXPORT_ENTRY not in network.metadata:
        return None
    return Labels.decode(network.metadata[CHIP_EXPORT_ENTRY].tobytes())


def _channels_first(sizes: Sequence[Size]) -> tuple[Size, ...]:
    """The sizes of a batch of channels-last images or sequences, in the model's order. Others stay as they are."""
    if len(sizes) not in (3, 4):
        return tuple(sizes)
    return (sizes[0], sizes[-1], *sizes[1:-1])


def _possible_output_shapes(interface: Interface | None) -> set[Shape]:
    """Those of the model, and those ahead of its tail, where a file may stop."""
    if interface is None:
        return set()
    shapes = set(interface.output_shapes)
    if isinstance(interface, Model) and interface.has_graph:
        shapes.update(Model.of(interface.graph, interface.target).output_shapes)
    return shapes


def _in_layer_order(stored: Array, layer: LayerTensor) -> Array:
    """Undo the reshape and the transposition with which the file stores a layer's result."""
    stored_shape = [layer.shape[axis] for axis in layer.order]
    inverse_order = np.argsort(layer.order) + 1
    return stored.reshape(len(stored), *stored_shape).transpose(0, *inverse_order)


class TFLiteFile(FileRunner):
    """XNNPACK shows nothing but outputs, so with it the layers come from a second session, on the optimized kernels."""

    runtime = "LiteRT"

    def __init__(
        self,
        content: bytes,
        name: str,
        interface: Interface | None,
        kernels: str = "XNNPACK",
        session: type[Session | IsolatedSession] = Session,
    ) -> None:
        self.name = name
        self._kernels = kernels
        self._kernels_show_layers = kernels != "XNNPACK"
        self._open_session = functools.partial(session, content, default_threads())
        with reading(name, "a TFLite model"):
            with place(name):
                network = read_network(content)
                self.labels = _labels_of(network)
            self._port_quantization = PortQuantization.of_tflite(network)
            self._find_layers(network, interface)
            self._find_inputs(interface)
        self._output_shapes = _possible_output_shapes(interface)
        self.is_own_export = self.labels is not None
        self.left_out = self.labels.left_out if self.labels else ""
        gives_integers = all(np.dtype(port["dtype"]).kind == "i" for port in self._output_session.outputs)
        self.stops_before_tail = self.is_own_export or gives_integers

    def port_quantization(self) -> PortQuantization:
        return self._port_quantization

    @functools.cached_property
    def _output_session(self) -> Session | IsolatedSession:
        return self._open_session(self._kernels, keep_tensors=bool(self.layers) and self._kernels_show_layers)

    @functools.cached_property
    def _layer_session(self) -> Session | IsolatedSession:
        return self._open_session("optimized", keep_tensors=True)

    def _find_layers(self, network: Network, interface: Interface | None) -> None:
        """Keep the labelled layers that the file still has, and that the model has too."""
        numbers = {tensor.name: tensor.number for tensor in network.tensors}
        labelled = self.labels.layers if self.labels else {}
        self.layers = {
            name: layer
            for name, layer in labelled.items()
            if layer.tensor in numbers and (interface is None or name in interface.layer_shapes)
        }
        self._layer_tensor_numbers = [numbers[layer.tensor] for layer in self.layers.values()]

    def _is_input_channels_last(self, index: int, sizes: Sizes, interface: Interface | None) -> bool:
        if self.labels is not None:
            return f"input{index}" in self.labels.channels_last
        if interface is None or index >= len(interface.input_shapes):
            return False
        shape = interface.input_shapes[index]
        return not fits(sizes, shape) and fits(_channels_first(sizes), shape)

    def _find_inputs(self, interface: Interface | None) -> None:
        self._channels_last_inputs: list[bool] = []
        declared = []
        for index, port in enumerate(self._output_session.inputs):
            sizes = [int(size) if size > 0 else None for size in port["shape_signature"]]
            is_channels_last = self._is_input_channels_last(index, sizes, interface)
            self._channels_last_inputs.append(is_channels_last)
            declared.append(DeclaredInput(port["dtype"], _channels_first(sizes) if is_channels_last else sizes))
        self.adopt_inputs(declared, interface)

    def _is_output_channels_last(self, index: int, shape: Shape) -> bool:
        """Where the shape fits the model in both orders, the output is taken to have the order of the inputs."""
        if len(shape) <= 2:
            return False
        if self.labels is not None:
            return f"output{index}" in self.labels.channels_last
        fits_as_it_is = shape[1:] in self._output_shapes
        fits_transposed = _channels_first(shape)[1:] in self._output_shapes
        return fits_transposed and (any(self._channels_last_inputs) or not fits_as_it_is)

    def _feed(self, batch: Batch) -> list[Array]:
        feed = []
        for values, port, is_channels_last in zip(batch, self._output_session.inputs, self._channels_last_inputs):
            in_file_order = np.moveaxis(values, 1, -1) if is_channels_last else values
            feed.append(np.ascontiguousarray(in_file_order, port["dtype"]))
        return feed

    def compute(self, batch: Batch, layers: bool) -> Run:
        feed = self._feed(batch)
        output_count = len(self._output_session.outputs)
        tensor_numbers = self._layer_tensor_numbers if layers else []
        if self._kernels_show_layers or not tensor_numbers:
            results = self._output_session.run(feed, tensor_numbers)
            stored_layers = results[output_count:]
        else:
            results = self._output_session.run(feed)
            stored_layers = self._layer_session.run(feed, tensor_numbers)[output_count:]
        outputs = [
            np.moveaxis(values, -1, 1) if self._is_output_channels_last(index, values.shape) else values
            for index, values in enumerate(results[:output_count])
        ]
        layer_results = {
            name: _in_layer_order(values, layer) for (name, layer), values in zip(self.layers.items(), stored_layers)
        }
        return Run(outputs, layer_results)
