"""Anyone's ONNX file, run in place of a model."""

import copy
import functools
from typing import Any

import numpy as np
import onnx

from bittrue.exporter.onnx.integer import hazards
from bittrue.files import onnx_metadata, reading
from bittrue.files.values import Batch
from bittrue.graph.model import Interface, Run
from bittrue.importer.onnx.own_export import read_labels
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.onnxruntime import runtime
from bittrue.simulator.engines.threads import default_threads

_INTEGERS = {number for name, number in onnx.TensorProto.DataType.items() if "INT" in name}


class OnnxFile(FileRunner):
    """Outputs come from the file as it is. Layers come from a second session, as exposing them changes fusions."""

    runtime = "ONNX Runtime"

    def __init__(
        self,
        model: onnx.ModelProto,
        name: str,
        interface: Interface | None,
        threads: int | None = None,
        optimize: bool = True,
    ) -> None:
        self.name, self.model, self._options = name, model, (threads or default_threads(), optimize)
        self.properties = read_labels(model)
        keeps_types = self.properties.get("input_range") == onnx_metadata.TYPED_INPUT_RANGE
        with reading(name, "an ONNX model"):
            constants = {tensor.name for tensor in model.graph.initializer}
            inputs = {x.name: x.type.tensor_type for x in model.graph.input if x.name not in constants}
            self._dtypes = {key: onnx.helper.tensor_dtype_to_np_dtype(x.elem_type) for key, x in inputs.items()}
            sizes = [[d.dim_value if d.dim_value > 0 else None for d in x.shape.dim] or None for x in inputs.values()]
            self.accept(list(zip(self._dtypes.values(), sizes)), interface, keeps_types)
            listed = onnx_metadata.stored_layers(model).items()
            self.layers = {key: x for key, x in listed if interface is None or key in interface.layer_shapes}
            self.hazards = hazards.find(model)
        integral = all(x.type.tensor_type.elem_type in _INTEGERS for x in model.graph.output)
        self.left_out = self.properties.get("left_out", "")
        says_so = bool(self.left_out) or self.properties.get("mode") == "integer"
        self.stops_before_tail = says_so or (integral and not self.properties)
        if self.properties.get("exactness") == "inexact":
            self.notes = ("The file is labelled inexact: mode 'simplified' leaves out the rounding. 'full' keeps it.",)

    def _session(self, model: onnx.ModelProto) -> Any:
        with reading(self.name, "an ONNX model"):
            return runtime.session(model, *self._options)

    @functools.cached_property
    def _whole(self) -> Any:
        return self._session(self.model)

    @functools.cached_property
    def _opened(self) -> Any:
        opened = copy.deepcopy(self.model)
        del opened.graph.output[:]
        opened.graph.output.extend(onnx.ValueInfoProto(name=layer.tensor) for layer in self.layers.values())
        return self._session(opened)

    def compute(self, batch: Batch, layers: bool) -> Run:
        feed = {name: x.astype(dtype) for (name, dtype), x in zip(self._dtypes.items(), batch)}
        stored = self._opened.run(None, feed) if layers and self.layers else []
        named = {name: _integers(y, layer) for (name, layer), y in zip(self.layers.items(), stored)}
        return Run(self._whole.run(None, feed), named)


def _integers(stored: np.ndarray, layer: onnx_metadata.StoredLayer) -> np.ndarray:
    if layer.offset:
        stored = stored.astype(np.int16 if stored.itemsize == 1 else stored.dtype) - layer.offset
    return stored * 2.0**-layer.exponent if layer.exponent else stored
