"""Run the host's tail of an exported ONNX file: the nodes, such as a softmax, that come after the integer layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.helper import tensor_dtype_to_np_dtype

from bittrue.files import onnx_metadata, onnx_sessions
from bittrue.files.onnx_reading import cut
from bittrue.files.values import Array, Arrays, Batch
from bittrue.graph import in_onnx
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile


class HostTail:
    """The part of the file that leads from its inputs and the layers in `reads` to its outputs, on ONNX Runtime."""

    def __init__(self, exported: onnx.ModelProto, reads: Sequence[str]) -> None:
        self._exported = exported
        self._reads = reads
        inputs, outputs = onnx_metadata.own_ports(exported)
        self._input_names = [port.name for port in inputs]
        stored_layers = onnx_metadata.stored_layers(exported)
        self._layers = {name: layer for name, layer in stored_layers.items() if name in reads}
        starts = self._input_names + [layer.tensor for layer in self._layers.values()]
        tail = cut(exported, starts, [port.name for port in outputs])
        self._dtypes = {
            port.name: tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type) for port in tail.graph.input
        }
        self._session = onnx_sessions.session(tail, 1)
        self.checksum = in_onnx.checksum(tail)

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be copied, so a copy opens its own."""
        return HostTail, (self._exported, self._reads)

    def __call__(self, batch: Batch, layers: Mapping[str, Array]) -> Arrays:
        """The file's outputs, from its inputs and each layer's integers."""
        tensors: dict[str, Array] = dict(zip(self._input_names, batch))
        for name, layer in self._layers.items():
            tensors[layer.tensor] = layers[name] * 2.0**layer.exponent + layer.offset
        feed = {name: tensors[name].astype(dtype) for name, dtype in self._dtypes.items()}
        return self._session.run(None, feed)


def tail_checksum(file: OnnxFile) -> str:
    """The checksum of the tail's nodes. Empty if the file names no tail, or no longer shows where that starts."""
    try:
        reads = in_onnx.tail_reads(file.model)
        if not set(reads) <= file.layers.keys():
            return ""
        return HostTail(file.model, reads).checksum
    except Exception:  # the file may have been edited in any way, in its metadata too
        return ""
