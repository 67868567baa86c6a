"""Anyone's TFLite file, run in place of a model."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bittrue.exporter.tflite import labels
from bittrue.exporter.tflite.flatbuffer import IDENTIFIER, litert
from bittrue.files.errors import InputError, brief, place
from bittrue.files.paths import PathLike, existing, reading
from bittrue.files.values import Batch
from bittrue.graph.ops import MAX_TENSOR_VALUES, Shape
from bittrue.layers.capture import running
from bittrue.layers.capture.running import Interface, Run
from bittrue.simulator.engines.litert.session import IsolatedSession, Session
from bittrue.simulator.engines.onnxruntime.onnx_file import check_interface

SUFFIX = ".tflite"


def is_tflite(path: PathLike) -> bool:
    """Told by the content, or else by the name, so that a damaged file is reported as what it was meant to be."""
    file = Path(path)
    if file.suffix.lower() == SUFFIX:
        return True
    try:
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(8)[4:] == IDENTIFIER
    except OSError:
        pass  # whichever reader gets it will say why it cannot be read
    return False


def _inspect(content: bytes) -> tuple[labels.Labels | None, dict[str, int]]:
    """The labels of a file of ours, and the number of each tensor by its name."""
    if content[4:8] != IDENTIFIER:
        raise ValueError(f"it lacks the mark {IDENTIFIER.decode()}")
    model = litert("schema_py_generated").Model.GetRootAs(content)
    subgraph, numbers = model.Subgraphs(0), {}
    for number in range(subgraph.TensorsLength()):
        tensor = subgraph.Tensors(number)
        name = (tensor.Name() or b"").decode(errors="replace")
        if tensor.ShapeLength() and math.prod(tensor.ShapeAsNumpy().tolist()) > MAX_TENSOR_VALUES:
            raise InputError(f"'{name[:200]}' is past the limit of {MAX_TENSOR_VALUES} values.")
        numbers[name] = number
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == labels.ENTRY.encode():
            return labels.Labels.decode(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes()), numbers
    return None, numbers


def _channels_first(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return (sizes[0], sizes[-1], *sizes[1:-1]) if len(sizes) in (3, 4) else tuple(sizes)


def _fits(sizes: Sequence[int | None], shape: Shape) -> bool:
    return len(sizes) == len(shape) + 1 and all(size in (None, wanted) for size, wanted in zip(sizes[1:], shape))


class TFLiteFile:
    """Takes and gives the model's axis order, whichever the file has.

    Layers come from the optimized kernels where the outputs come from XNNPACK, which shows nothing of its insides.
    """

    def __init__(
        self,
        content: bytes,
        name: str,
        interface: Interface,
        kernels: str = "XNNPACK",
        session: type[Session | IsolatedSession] = Session,
    ) -> None:
        self.name, threads = name, torch.get_num_threads()
        with reading(name, "a TFLite model"):
            with place(name):
                self._labels, numbers = _inspect(content)
            listed = self._labels.layers if self._labels else {}
            self._layers = {key: x for key, x in listed.items() if key in interface.layer_names and x.tensor in numbers}
            self._tensors = [numbers[layer.tensor] for layer in self._layers.values()]
            opaque = kernels == "XNNPACK"
            self._whole = session(content, threads, kernels, bool(self._layers) and not opaque)
            self._opened = session(content, threads, "optimized", True) if self._layers and opaque else None
            self._check_inputs(interface.input_shapes)
        self._output_shapes = interface.output_shapes
        integral = all(np.dtype(port["dtype"]).kind == "i" for port in self._whole.outputs)
        self.stops_before_tail = self._labels is not None or integral

    @classmethod
    def open(cls, path: PathLike, interface: Interface) -> "TFLiteFile":
        file = existing(path, "TFLite file")
        with reading(file, "a TFLite model"):
            content = file.read_bytes()
        return cls(content, str(file), interface, session=IsolatedSession)

    @property
    def scaled_ports(self) -> list[str]:
        """Inputs and outputs whose stored integers stand for other numbers."""
        ports = (*self._whole.inputs, *self._whole.outputs)
        return [port["name"] for port in ports if port["quantization"] not in ((0, 0), (1, 0))]

    def _check_inputs(self, shapes: Sequence[Shape]) -> None:
        ports = self._whole.inputs
        sizes = [[int(size) if size > 0 else None for size in port["shape_signature"]] for port in ports]
        listed = self._labels.channels_last if self._labels else ()
        self._moved = [f"input{index}" in listed for index in range(len(ports))]
        if self._labels is None and len(ports) == len(shapes):
            self._moved = [not _fits(x, shape) and _fits(_channels_first(x), shape) for x, shape in zip(sizes, shapes)]
        seen = [_channels_first(x) if moved else x for x, moved in zip(sizes, self._moved)]
        check_interface(self.name, [(port["dtype"], x) for port, x in zip(ports, seen)], shapes)
        self._fixed_rows = next((x[0] for x in sizes if x[0]), None)

    def _in_model_order(self, index: int, y: NDArray[Any]) -> NDArray[Any]:
        if self._labels is not None:
            moved = f"output{index}" in self._labels.channels_last
        else:
            fits = y.shape[1:] in self._output_shapes
            moved = _channels_first(y.shape)[1:] in self._output_shapes and (any(self._moved) or not fits)
        return np.moveaxis(y, -1, 1) if moved and y.ndim > 2 else y

    def _run(self, batch: Batch) -> Run:
        count, outputs = len(batch[0]), len(self._whole.outputs)
        feed = []
        for x, port, moved in zip(batch, self._whole.inputs, self._moved):
            x = np.concatenate([x, np.zeros(((self._fixed_rows or count) - count, *x.shape[1:]), x.dtype)])
            feed.append(np.ascontiguousarray(np.moveaxis(x, 1, -1) if moved else x, port["dtype"]))
        try:
            found = self._whole.run(feed, () if self._opened else self._tensors)
            stored = (self._opened.run(feed, self._tensors) if self._opened else found)[outputs:]
            layers = {
                name: y.reshape(len(y), *(x.shape[axis] for axis in x.order)).transpose(0, *np.argsort(x.order) + 1)
                for (name, x), y in zip(self._layers.items(), stored)
            }
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(
                f"{self.name}: LiteRT cannot run it on a batch of {count} ({brief(error)}). Is it damaged?"
            ) from error
        if not all(y.ndim and y.dtype.kind in "biuf" for y in found[:outputs]):
            raise InputError(f"{self.name}: has an output that is no batch of numbers. Is it of this model?")
        rows = slice(count if self._fixed_rows else None)
        results = [self._in_model_order(index, y)[rows] for index, y in enumerate(found[:outputs])]
        return Run(results, {name: y[rows] for name, y in layers.items()})

    def __call__(self, batch: Batch) -> Run:
        return running.join([self._run(piece) for piece in running.split(batch, self._fixed_rows or len(batch[0]))])
