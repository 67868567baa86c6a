"""Conversion for tflite-micro: the file is written, read back as any other, and measured on the simulator."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.encoding import Decoding, Int8Encoding
from bittrue.conversion.family import Job
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.nodes import Network
from bittrue.conversion.float_graph.transposes import inverse
from bittrue.conversion.folder import FOLDER, TFLITE_MODEL
from bittrue.conversion.from_onnx import qdq_notes
from bittrue.conversion.python_text import identifier
from bittrue.conversion.result import Conversion, WrittenFolder
from bittrue.conversion.tflite_micro import scales
from bittrue.conversion.tflite_micro.int8_builder import grid_of
from bittrue.conversion.tflite_micro.writer import Writer
from bittrue.files import InputError, PathLike, listing
from bittrue.files.outputs import Overwrite
from bittrue.files.tflite.metadata import CONVERSION_ENTRY, DEVICE_ENTRY
from bittrue.files.tflite.writer import write_network
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.conversion_record import KEEP_WINNER, CalibrationKind, ConversionRecord
from bittrue.graph.graph import Output
from bittrue.importer.tflite.naming import layer_names
from bittrue.layers.capture.graph_module import Call, glue_call
from bittrue.layers.capture.tracing import tensors_in
from bittrue.precision.noise import decibels, relative_noise
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.integer_files import standard_model

MODEL = "model.tflite"


@dataclass(frozen=True)
class Int8Conversion(Conversion):
    """Its `model` is a standard int8 model, as `bittrue.load` gives one."""

    _content: bytes = field(default=b"", repr=False)

    def predict(self, *inputs: Any) -> list[Tensor]:
        """`encode`, the simulator and `decode` in one. There are no gradients."""
        outputs = open_engine(self.model).run([x.numpy() for x in tensors_in(self.encode(*inputs))]).outputs
        return self.decode([torch.from_numpy(y) for y in outputs])

    def write(self, folder: Path, example: Any, overwrite: Overwrite) -> WrittenFolder:
        FOLDER.write(folder, {TFLITE_MODEL: self._content}, overwrite)
        return WrittenFolder([folder / TFLITE_MODEL])

    def save(self, folder: PathLike, example: Any = None, *, force: bool = False) -> list[Path]:
        return self.write(Path(folder), example, Overwrite(force)).files


def _permutation(order: Shape) -> tuple[Call, ...]:
    return (glue_call(ops.Transpose(order), ()),) if order != tuple(sorted(order)) else ()


def _layer_results(result: Int8Conversion, writer: Writer, probe: Samples) -> list[Tensor]:
    """What each of the writer's layers gives in the written file, as real values in the float model's layout."""
    names = {op.outputs[0]: layer_names(index, op)[0] for index, op in enumerate(writer.builder.operators)}
    outputs = tuple(Output(names[layer.result.tensor]) for layer in writer.layers)
    model = type(result.model).of(replace(result.model.graph, outputs=outputs), result.model.target)
    inputs = [x.numpy() for x in tensors_in(result.encode(probe))]
    results = []
    for layer, stored in zip(writer.layers, open_engine(model).run(inputs).outputs):
        scale, zero_point = grid_of(layer.result.tensor)
        integers = stored.reshape(len(stored), -1)[:, layer.result.positions]
        results.append(torch.from_numpy((integers.astype(np.float32) - zero_point) * scale))
    return results


def _measured(result: Int8Conversion, writer: Writer, probe: Samples) -> Int8Conversion:
    """The result with the signal-to-noise ratios of its layers and outputs."""
    network = writer.network
    layers = {layer.end: (layer, y) for layer, y in zip(writer.layers, _layer_results(result, writer, probe))}
    noise: dict[str, float] = {}
    types: dict[str, str] = {}
    taken: set[str] = set()
    for node, _, exact in network.walk(probe):
        if node not in layers:
            continue
        layer, found = layers[node]
        # What a QDQ file cuts off is no noise: its saturation often stands in for a ReLU.
        limits = scales.saturation_after(network, node)
        name = identifier(layer.node.name, taken)
        noise[name] = decibels(relative_noise(exact.clamp(*limits), found.clamp(*limits)))
        types[name] = layer.kind
    without_tail = replace(result, outputs=tuple(replace(y, host=()) for y in result.outputs))
    snr = [decibels(relative_noise(*pair)) for pair in zip(network.run(probe), without_tail.predict(probe))]
    return replace(result, noise=noise, types=types, snr=snr)


def _written(network: Network, writer: Writer, calibration_kind: CalibrationKind | None) -> Int8Conversion:
    """Serialize the writer's operators, and read the file back."""
    for op in writer.builder.operators:
        if op.kind == "TRANSPOSE":
            scope = op.outputs[0].name.rpartition("/")[0]
            network.note(scope, "it needs its values in another order, which costs a TRANSPOSE")
    coding = {
        "inputs": [order for _, order in writer.inputs],
        "outputs": [order for _, order in writer.outputs],
        "host": [[call.function.partition(".")[2] for call in y.host] for y in network.outputs],
    }
    inputs = [tensor for tensor, _ in writer.inputs]
    outputs = [tensor for tensor, _ in writer.outputs]
    metadata = {CONVERSION_ENTRY: json.dumps(coding).encode(), DEVICE_ENTRY: network.target.name.encode()}
    if calibration_kind is not None:
        metadata[calibration_kind.metadata_name] = b"true"
    content = write_network(writer.builder.finish(inputs, outputs, metadata))
    encodings, decodings = [], []
    for x, (tensor, order) in zip(network.inputs, writer.inputs):
        scale, zero = grid_of(tensor)
        encodings.append(Int8Encoding(x.shape, scale, -zero * scale + 0.0, layout=_permutation(order)))
    for y, (tensor, order) in zip(network.outputs, writer.outputs):
        layout = _permutation(inverse(order)) if order else (glue_call(ops.Reshape(()), ()),)
        decodings.append(Decoding(grid_of(tensor).scale, 1, y.host, tensor.zero_point, layout))
    record = ConversionRecord(calibration_kind, KEEP_WINNER.issuperset(coding["host"][0]))
    model = replace(standard_model(content, MODEL), conversion=record)
    return Int8Conversion(
        model,
        network.target.name,
        tuple(encodings),
        tuple(decodings),
        network.rewrites,
        calibration_kind=calibration_kind,
        _content=content,
    )


def convert(job: Job) -> Int8Conversion:
    """Samples that are not real are noise. They serve only to measure, so `qdq_file` must then give every scale."""
    network, samples, are_real, qdq_file = job.graph, job.samples, job.is_calibrated, job.qdq_file
    probe = statistics.probe(network, samples)
    chosen = scales.Scales(network, samples, are_real)
    writer = Writer(network, chosen, scales.correct_biases(network, probe) if are_real else {})
    if chosen.calibrated and not are_real:
        origins = listing(dict.fromkeys(node.origin for node in chosen.calibrated), 4)
        raise InputError(f"{origins}: the file gives its result no scale. Add --calibration X.npy, some real inputs.")
    if qdq_file is not None:
        qdq_notes.note_int8_weights(network, writer.rounded, qdq_file.layers_with_quantized_weights())
        qdq_notes.note_new_scales(network, chosen.calibrated)
    return _measured(_written(network, writer, job.calibration_kind), writer, probe)
