"""Anyone's ONNX file, run in place of a model."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from bittrue.exporter.onnx import hazards
from bittrue.files import onnx_metadata
from bittrue.files.errors import InputError, brief, place
from bittrue.files.paths import reading
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Batch, Shape, check_size, split
from bittrue.graph.model import Interface, Run, Runner, join
from bittrue.simulator.engines.onnxruntime import runtime
from bittrue.simulator.engines.threads import default_threads

_INTEGERS = {number for name, number in onnx.TensorProto.DataType.items() if "INT" in name}


def checked_inputs(
    file: str, declared: Sequence[tuple[Any, Sequence[int | None] | None]], interface: Interface | None
) -> tuple[Shape, ...]:
    """`declared` has the type and the shape of each of a file's inputs, with None for what is left open."""
    shapes = interface.input_shapes if interface else tuple(tuple(x or 0 for x in (y or ())[1:]) for _, y in declared)
    if len(declared) != len(shapes):
        raise InputError(f"{file}: has {len(declared)} input(s), and the model has {len(shapes)}. Is it of this model?")
    for (dtype, sizes), shape in zip(declared, shapes):
        with place(file):
            check_size(shape)
        if np.dtype(dtype).kind not in "if":
            raise InputError(f"{file}: takes {np.dtype(dtype)}, which cannot hold the chip's range -128..127.")
        if sizes is not None and (
            len(sizes) != len(shape) + 1 or any(a not in (None, b) for a, b in zip(sizes[1:], shape))
        ):
            raise InputError(
                f"{file}: takes inputs of shape {tuple(sizes[1:])}, and the model takes {shape}. Is it of this model?"
            )
    return shapes


class OnnxFile(Runner):
    """Outputs come from the file as it is. Layers come from a second session, as exposing them changes the fusions.

    Without an `interface` to fit, it has the shapes that it declares.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        name: str,
        interface: Interface | None,
        threads: int | None = None,
        optimize: bool = True,
    ) -> None:
        self.name, self.model, self._options = name, model, (threads or default_threads(), optimize)
        self.properties, self.hazards = onnx_metadata.properties(model), ()
        with reading(name, "an ONNX model"):
            constants = {tensor.name for tensor in model.graph.initializer}
            inputs = {x.name: x.type.tensor_type for x in model.graph.input if x.name not in constants}
            self._dtypes = {key: onnx.helper.tensor_dtype_to_np_dtype(x.elem_type) for key, x in inputs.items()}
            sizes = [[d.dim_value if d.dim_value > 0 else None for d in x.shape.dim] or None for x in inputs.values()]
            self.input_shapes = checked_inputs(name, list(zip(self._dtypes.values(), sizes)), interface)
            self._fixed_rows = next((shape[0] for shape in sizes if shape and shape[0]), None)
            if (self._fixed_rows or 0) * sum(map(math.prod, self.input_shapes)) > MAX_TENSOR_VALUES:
                raise InputError(f"{name}: its fixed batch size is past the limit of {MAX_TENSOR_VALUES} values.")
            listed = onnx_metadata.stored_layers(model).items()
            self.layers = {key: x for key, x in listed if interface is None or key in interface.layer_shapes}
            self.hazards = hazards.find(model)
        integral = all(x.type.tensor_type.elem_type in _INTEGERS for x in model.graph.output)
        self.stops_before_tail = self.properties.get("mode") == "integer" or (integral and not self.properties)
        if self.properties.get("exactness") == "inexact":
            self.notes = (
                "The file is labelled inexact: mode 'simplified' leaves out the rounding. Mode 'full' keeps it.",
            )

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

    def _run(self, batch: Batch, layers: bool) -> Run:
        count, spare = len(batch[0]), (self._fixed_rows or 0) - len(batch[0])
        if spare > 0:
            batch = tuple(np.concatenate([x, np.zeros((spare, *x.shape[1:]), x.dtype)]) for x in batch)
        feed = {name: x.astype(dtype) for (name, dtype), x in zip(self._dtypes.items(), batch)}
        whole, opened = self._whole, self._opened if layers and self.layers else None
        try:
            outputs, stored = whole.run(None, feed), opened.run(None, feed) if opened else []
        except Exception as error:
            raise InputError(
                f"{self.name}: ONNX Runtime cannot run it on a batch of {count}: {brief(error)}"
            ) from error
        if not all(isinstance(y, np.ndarray) and y.dtype.kind in "biuf" for y in outputs):
            raise InputError(f"{self.name}: has an output that is no tensor of numbers. Is it of this model?")
        if spare > 0:
            outputs, stored = ([y[:count] for y in side] for side in (outputs, stored))
        return Run(outputs, {name: _integers(y, layer) for (name, layer), y in zip(self.layers.items(), stored)})

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        return join([self._run(piece, layers) for piece in split(tuple(inputs), self._fixed_rows or len(inputs[0]))])


def _integers(stored: np.ndarray, layer: onnx_metadata.StoredLayer) -> np.ndarray:
    if layer.offset:
        stored = stored.astype(np.int16 if stored.itemsize == 1 else stored.dtype) - layer.offset
    return stored * 2.0**-layer.exponent if layer.exponent else stored
