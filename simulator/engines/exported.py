"""ONNX and TFLite files as runners, and those that bittrue exported as models."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.helper import tensor_dtype_to_np_dtype

from bittrue.exporter.tflite.labels import ENTRY
from bittrue.files import InputError, PathLike, existing, in_words, onnx_metadata, place, reading, warn
from bittrue.files.onnx_reading import cut, read_onnx
from bittrue.files.tflite.metadata import DEVICE_ENTRY
from bittrue.files.tflite.model import IDENTIFIER, Network
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Array, Arrays, Batch, Shape, typed
from bittrue.graph import in_onnx
from bittrue.graph.model import Interface, Model, Runner, Tail
from bittrue.graph.target import Target
from bittrue.importer.tflite.reading import to_graph
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.litert.session import KERNELS, MICRO, IsolatedSession
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.engines.litert.tflite_file import TFLiteFile
from bittrue.simulator.engines.onnxruntime import runtime
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.registry import open_engine
from bittrue.targets.finding import find_target
from bittrue.targets.tflite_micro.target import BUILDS, TFLITE_MICRO, MicroBuild


def open_file(path: PathLike, interface: Interface | None) -> FileRunner:
    """The kind is told by the content, or else by the name, so that a damaged file is reported as what it should be."""
    is_named = Path(path).suffix.lower() == ".tflite"
    file = existing(path, "TFLite file" if is_named else "ONNX file")
    with reading(file, "a model"), file.open("rb") as stream:
        if is_named or stream.read(8)[4:] == IDENTIFIER:
            if interface and interface.input_types:
                return StandardFile(file.read_bytes(), str(file), interface)
            return TFLiteFile(file.read_bytes(), str(file), interface, session=IsolatedSession)
    return OnnxFile(read_onnx(file), str(file), interface)


def every_way(content: bytes, name: str, interface: Interface) -> Iterator[Runner]:
    """A fresh export as its runtime runs it by default, and then in each other way that it has."""
    read_back = standard_model(content, name) if content[4:8] == IDENTIFIER else None
    if read_back:  # a standard int8 file, which no runtime of the desktop's computes as its device does
        engine = open_engine(read_back)
        engine.name = f"{name}, read back"
        yield engine
    elif content[4:8] == IDENTIFIER:
        yield from (TFLiteFile(content, f"{name}, on {kernels} kernels", interface, kernels) for kernels in KERNELS)
    else:
        yield OnnxFile(model := onnx.load_from_string(content), name, interface)
        yield OnnxFile(model, f"{name}, unoptimized", interface, optimize=False)


class _Host:
    """A file's own nodes after the layers that its tail reads, which ONNX Runtime runs as the host."""

    def __init__(self, model: onnx.ModelProto, reads: Sequence[str]) -> None:
        self._arguments, self._inputs = (model, reads), [x.name for x in model.graph.input]
        self._stored = {name: x for name, x in onnx_metadata.stored_layers(model).items() if name in reads}
        starts = [*self._inputs, *(x.tensor for x in self._stored.values())]
        part = cut(model, starts, [y.name for y in model.graph.output])
        self._types = {x.name: tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in part.graph.input}
        self._session, self.checksum = runtime.session(part, 1), in_onnx.checksum(part)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Host, self._arguments

    def __call__(self, batch: Batch, layers: Mapping[str, Array]) -> Arrays:
        feed: dict[str, Array] = dict(zip(self._inputs, batch))
        feed |= {x.tensor: layers[name] * 2.0**x.exponent for name, x in self._stored.items()}
        return self._session.run(None, {name: feed[name].astype(dtype) for name, dtype in self._types.items()})


def _tail(file: OnnxFile, described: dict[str, Any]) -> Tail:
    host, content = _Host(file.model, described["reads"]), file.model.SerializeToString(deterministic=True)
    return Tail(**described, finish=host, file=content, checksum=host.checksum)


def tail_checksum(file: OnnxFile) -> str:
    """Even of an edited file. Empty if it names no tail, or no longer shows where that starts."""
    with suppress(Exception):
        if {*(reads := in_onnx.tail_reads(file.model))} <= file.layers.keys():
            return _Host(file.model, reads).checksum
    return ""


def _as_it_is(file: FileRunner, target: Target, cause: str) -> Model:
    """Its shapes are found by running it."""
    types = None if target.has_simulate_mode else file.input_types
    zeros = file.run(typed([np.zeros((2, *shape), np.int8) for shape in file.input_shapes], types))
    refusal = f"{file.name}: {cause}, so it can only be run as it is. Name its source, or an exact ONNX export of that."
    shapes = tuple(y.shape[1:] for y in zeros.outputs)
    return Model(file.input_shapes, shapes, {}, types, target=target, lowered=None, refusal=refusal, file=file)


def _build_for(network: Network, device: str | int | None) -> MicroBuild:
    """The device that is asked for, or else the one that the file was converted for, or the default."""
    if device is None and DEVICE_ENTRY in network.metadata:
        device = network.metadata[DEVICE_ENTRY].tobytes().decode()
    target = TFLITE_MICRO if device is None else find_target(device)
    if not isinstance(target, MicroBuild):
        raise InputError(
            f"is a standard int8 file, which the {target.name} does not run. Leave the device out, or name "
            f"{in_words(list(BUILDS))}."
        )
    return target


def standard_model(content: bytes, path: PathLike, device: str | int | None = None) -> Model | None:
    """None for a file that bittrue exported for a chip."""
    with reading(path, "a TFLite model"), place(path):
        if ENTRY in (network := read_network(content)).metadata:
            return None
        target = _build_for(network, device)
        model = Model.of(to_graph(network, target), target)
    return replace(model, file=StandardFile(content, f"{path}, on tflite-micro", model, MICRO))


def open_model(path: PathLike, device: str | int | None = None) -> Model:
    """Only a file that is as bittrue wrote it is taken for the graph that it names.

    `device` chooses how a standard int8 file is computed. An export has its own.
    """
    is_tflite = Path(path).suffix.lower() == ".tflite"
    if is_tflite and (standard := standard_model(existing(path, "TFLite file").read_bytes(), path, device)):
        return standard
    file = open_file(path, None)
    labels = (
        file.properties
        if isinstance(file, OnnxFile)
        else vars(file.labels)
        if isinstance(file, TFLiteFile) and file.labels
        else {}
    )
    if "device" not in labels:
        raise InputError(
            f"{path}: bittrue did not export it, or its metadata is gone, so nothing tells what its numbers stand "
            "for. Check it against its model with bittrue compare MODEL --against FILE."
        )
    if file.left_out:
        warn(
            f"{path}: stops before {file.left_out}, which is left to the host, so its outputs and their accuracy are "
            "not the whole model's. For those, use its source, or an export of that in mode 'full'."
        )
    with reading(path, "a file that bittrue exported"), place(path):
        target = find_target(labels["device"])
        edited = isinstance(file, OnnxFile) and in_onnx.is_edited(file.model)
        if isinstance(file, OnnxFile) and "graph" in labels and not edited:
            graph, described = in_onnx.extract(file.model)
            tail = _tail(file, described) if described else None
            shapes = {"output_shapes": tuple(map(_declared, file.model.graph.output))} if tail else {}
            return Model.of(graph, target, tail=tail, file=file, **shapes)
    cause = "it holds no graph, as only exact ONNX files of this release or later do"
    if edited:
        cause = "it was edited after its export"
        file.layers.clear()  # what the metadata says of them may no longer hold
        warn(f"{path}: {cause}, so it is run as it is and shows no layers. The chip may compute something else.")
    elif (exactness := labels.get("exactness", "exact")) != "exact":
        cause = f"it is labelled {exactness}"
        warn(f"{path}: {cause}, so its results may not be the chip's.")
    for hazard in file.hazards:
        warn(f"{path}: {hazard}")
    return _as_it_is(file, target, cause)


def _declared(port: onnx.ValueInfoProto) -> Shape:
    return tuple(size.dim_value for size in port.type.tensor_type.shape.dim[1:])
