"""Anyone's ONNX file, run in place of a model."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import external_data_helper

from bittrue.exporter.onnx import hazards
from bittrue.files import onnx_metadata
from bittrue.files.errors import InputError, brief, place
from bittrue.files.paths import MAX_FILE_BYTES, PathLike, existing, inside, reading
from bittrue.files.values import Batch
from bittrue.graph.ops import MAX_TENSOR_VALUES, Shape
from bittrue.layers.capture import running
from bittrue.layers.capture.running import Interface, Run
from bittrue.simulator.engines.onnxruntime import runtime


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor in a model, also in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(part)


def read_onnx(path: PathLike) -> onnx.ModelProto:
    file = existing(path, "ONNX file")
    with reading(file, "an ONNX model"), place(file):
        model = onnx.load_from_string(file.read_bytes())
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no graph with outputs")
        room = MAX_FILE_BYTES
        for tensor in _tensors(model):
            if math.prod(tensor.dims) > MAX_TENSOR_VALUES:
                raise InputError(f"'{tensor.name}' is past the limit of {MAX_TENSOR_VALUES} values.")
            if external_data_helper.uses_external_data(tensor):
                entries = {entry.key: entry.value for entry in tensor.external_data}
                source = existing(
                    inside(file.parent, entries.get("location", ""), "its external data"), "external data"
                )
                room -= int(entries.get("length", source.stat().st_size))
                if room < 0:
                    raise InputError(f"its external data is past the limit of {MAX_FILE_BYTES // 2**20} MiB.")
                external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
                tensor.data_location = onnx.TensorProto.DEFAULT
                del tensor.external_data[:]
    return model


def check_interface(
    file: str, declared: Sequence[tuple[Any, Sequence[int | None] | None]], shapes: Sequence[Shape]
) -> None:
    """`declared` has the type and the shape of each of a file's inputs, with None for what is left open."""
    if len(declared) != len(shapes):
        raise InputError(f"{file}: has {len(declared)} input(s), and the model has {len(shapes)}. Is it of this model?")
    for (dtype, sizes), shape in zip(declared, shapes):
        if np.dtype(dtype).kind not in "if":
            raise InputError(f"{file}: takes {np.dtype(dtype)}, which cannot hold the chip's range -128..127.")
        if sizes is not None and (
            len(sizes) != len(shape) + 1 or any(a not in (None, b) for a, b in zip(sizes[1:], shape))
        ):
            raise InputError(
                f"{file}: takes inputs of shape {tuple(sizes[1:])}, and the model takes {shape}. Is it of this model?"
            )


class OnnxFile:
    """Outputs come from the file as it is. Layers come from a second session, as exposing them changes the fusions."""

    def __init__(
        self, model: onnx.ModelProto, name: str, interface: Interface, threads: int | None = None, optimize: bool = True
    ) -> None:
        self.name, self.model = name, model
        threads = threads or torch.get_num_threads()
        with reading(name, "an ONNX model"):
            constants = {tensor.name for tensor in model.graph.initializer}
            inputs = {x.name: x.type.tensor_type for x in model.graph.input if x.name not in constants}
            self._dtypes = {key: onnx.helper.tensor_dtype_to_np_dtype(x.elem_type) for key, x in inputs.items()}
            sizes = [[d.dim_value if d.dim_value > 0 else None for d in x.shape.dim] or None for x in inputs.values()]
            check_interface(name, list(zip(self._dtypes.values(), sizes)), interface.input_shapes)
            self._fixed_rows = next((shape[0] for shape in sizes if shape and shape[0]), None)
            if (self._fixed_rows or 0) * sum(map(math.prod, interface.input_shapes)) > MAX_TENSOR_VALUES:
                raise InputError(f"{name}: its fixed batch size is past the limit of {MAX_TENSOR_VALUES} values.")
            self._layers = {
                key: x for key, x in onnx_metadata.stored_layers(model).items() if key in interface.layer_names
            }
            self._whole = runtime.session(model, threads, optimize)
            self._opened = runtime.session(self._with_layers(), threads, optimize) if self._layers else None
        self.properties = onnx_metadata.properties(model)
        self.hazards = hazards.find(model)  # sentences to show where the file fails
        integral = all("int" in output.type for output in self._whole.get_outputs())
        self.stops_before_tail = self.properties.get("mode") == "integer" or (integral and not self.properties)

    @classmethod
    def open(cls, path: PathLike, interface: Interface) -> "OnnxFile":
        return cls(read_onnx(path), str(Path(path)), interface)

    def _with_layers(self) -> onnx.ModelProto:
        opened = onnx.ModelProto()
        opened.CopyFrom(self.model)
        del opened.graph.output[:]
        opened.graph.output.extend(onnx.ValueInfoProto(name=layer.tensor) for layer in self._layers.values())
        return opened

    def _run(self, batch: Batch) -> Run:
        count, spare = len(batch[0]), (self._fixed_rows or 0) - len(batch[0])
        if spare > 0:
            batch = tuple(np.concatenate([x, np.zeros((spare, *x.shape[1:]), x.dtype)]) for x in batch)
        feed = {name: x.astype(dtype) for (name, dtype), x in zip(self._dtypes.items(), batch)}
        try:
            outputs, stored = self._whole.run(None, feed), self._opened.run(None, feed) if self._opened else []
        except Exception as error:
            raise InputError(
                f"{self.name}: ONNX Runtime cannot run it on a batch of {count}: {brief(error)}"
            ) from error
        if not all(isinstance(y, np.ndarray) and y.dtype.kind in "biuf" for y in outputs):
            raise InputError(f"{self.name}: has an output that is no tensor of numbers. Is it of this model?")
        if spare > 0:
            outputs, stored = ([y[:count] for y in side] for side in (outputs, stored))
        return Run(outputs, {name: _integers(y, layer) for (name, layer), y in zip(self._layers.items(), stored)})

    def __call__(self, batch: Batch) -> Run:
        return running.join([self._run(piece) for piece in running.split(batch, self._fixed_rows or len(batch[0]))])


def _integers(stored: np.ndarray, layer: onnx_metadata.StoredLayer) -> np.ndarray:
    if layer.offset:
        stored = stored.astype(np.int16 if stored.itemsize == 1 else stored.dtype) - layer.offset
    return stored * 2.0**-layer.exponent if layer.exponent else stored
