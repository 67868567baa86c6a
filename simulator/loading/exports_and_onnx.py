"""A file that bittrue exported, or another tool's quantized ONNX file, as a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from bittrue.files import InputError, PathLike, onnx_metadata, place, reading, warn
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.values import Shape, typed
from bittrue.graph import in_onnx
from bittrue.graph.model import Model, Tail
from bittrue.graph.target import Target
from bittrue.importer.onnx.own_export import EmbeddedGraph, read_embedded_graph
from bittrue.importer.onnx.quantized.reading import read_quantized
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.litert.tflite_file import TFLiteFile
from bittrue.simulator.engines.onnxruntime.host_tail import HostTail
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import is_tflite_file, open_file
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile
from bittrue.targets.finding import find_target

_NO_GRAPH = "it holds no graph, as only exact ONNX files of this release or later do"


def _labelled_device(file: FileRunner) -> str | None:
    """The device that bittrue exported the file for. None if the file has no such label."""
    if isinstance(file, OnnxFile):
        return file.properties.get("device")
    if isinstance(file, TFLiteFile) and file.labels:
        return file.labels.device
    return None


def _runnable_tail(exported: onnx.ModelProto, embedded: EmbeddedGraph) -> Tail | None:
    if not embedded.tail_fields:
        return None
    host = HostTail(exported, embedded.tail_fields["reads"])
    content = exported.SerializeToString(deterministic=True)
    return Tail(**embedded.tail_fields, finish=host, file=content, checksum=host.checksum)


def _model_with_graph(file: OnnxFile, target: Target, embedded: EmbeddedGraph) -> Model:
    tail = _runnable_tail(file.model, embedded)
    return Model.of(embedded.graph, target, output_shapes=embedded.output_shapes, tail=tail, file=file)


def _model_without_graph(file: FileRunner, target: Target, cause: str) -> Model:
    """Its output shapes are found by running it."""
    input_types = None if target.has_simulate_mode else file.input_types
    zeros = [np.zeros((2, *shape), np.int8) for shape in file.input_shapes]
    outputs = file.run(typed(zeros, input_types)).outputs
    refusal = f"{file.name}: {cause}, so it can only be run as it is. Name its source, or an exact ONNX export of that."
    return Model(
        input_shapes=file.input_shapes,
        output_shapes=tuple(output.shape[1:] for output in outputs),
        layer_shapes={},
        input_types=input_types,
        target=target,
        lowered=None,
        refusal=refusal,
        file=file,
    )


def quantized_onnx_model(file: onnx.ModelProto, path: PathLike, candidates: Sequence[tuple[Shape, ...]]) -> Model:
    """Another tool's quantized file, with ONNX Runtime as its runtime."""
    model = read_quantized(file, path, candidates).model
    return replace(model, file=QuantizedOnnxFile(file, str(path), model, model, model.graph))


def _open_export(file: FileRunner, path: PathLike) -> Model:
    device = _labelled_device(file)
    if device is None:
        raise InputError(
            f"{path}: bittrue did not export it, or its metadata is gone, so nothing tells what its numbers stand "
            "for. Check it against its model with bittrue compare MODEL --against FILE."
        )
    if file.left_out:
        warn(
            f"{path}: stops before {file.left_out}, which is left to the host, so its outputs and their accuracy are "
            "not the whole model's. For those, use its source, or an export of that in mode 'full'."
        )
    is_edited = False
    exactness = "exact"
    with reading(path, "a file that bittrue exported"), place(path):
        target = find_target(device)
        if isinstance(file, OnnxFile):
            is_edited = in_onnx.is_edited(file.model)
            exactness = file.properties.get("exactness", "exact")
            if "graph" in file.properties and not is_edited:
                return _model_with_graph(file, target, read_embedded_graph(file.model))
    cause = _NO_GRAPH
    if is_edited:
        cause = "it was edited after its export"
        file.layers.clear()  # what the metadata says of them may no longer hold
        warn(f"{path}: {cause}, so it is run as it is and shows no layers. The chip may compute something else.")
    elif exactness != "exact":
        cause = f"it is labelled {exactness}"
        warn(f"{path}: {cause}, so its results may not be the chip's.")
    for hazard in file.hazards:
        warn(f"{path}: {hazard}")
    return _model_without_graph(file, target, cause)


def open_export_or_onnx(path: PathLike, candidates: Sequence[tuple[Shape, ...]]) -> Model:
    """`candidates` are as for `integer_files.open_model`."""
    if is_tflite_file(path):
        return _open_export(open_file(path, None), path)
    file = read_onnx(path)
    if "device" not in onnx_metadata.properties(file) and file.producer_name != "bittrue":
        return quantized_onnx_model(file, path, candidates)
    return _open_export(OnnxFile(file, str(path), None), path)
