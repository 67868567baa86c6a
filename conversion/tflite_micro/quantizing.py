"""Quantizing for tflite-micro: the file is written, read back as any other, and measured on the simulator."""

import json
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.encoding import Decoding, Int8Encoding
from bittrue.conversion.family import Job
from bittrue.conversion.float_graph import statistics, transposes
from bittrue.conversion.float_graph.graph import FloatGraph, FloatOutput
from bittrue.conversion.float_graph.nodes import Input
from bittrue.conversion.folder import TFLITE_MODEL
from bittrue.conversion.from_onnx import qdq_notes
from bittrue.conversion.python_text import function_names, identifier
from bittrue.conversion.tflite_micro import source_layers, weights
from bittrue.conversion.tflite_micro.lowering.int8_builder import quantization_of
from bittrue.conversion.tflite_micro.lowering.whole_graph import Port, lower
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer
from bittrue.conversion.tflite_micro.portable.rewriting import RewrittenNetwork, make_portable
from bittrue.conversion.tflite_micro.result import Int8Conversion
from bittrue.conversion.tflite_micro.scales import ActivationScales, saturation_after
from bittrue.files import InputError, listing
from bittrue.files.tflite.metadata import CONVERSION_ENTRY, DEVICE_ENTRY
from bittrue.files.tflite.model import Network
from bittrue.files.tflite.writer import write_network
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.conversion_record import CalibrationKind, ConversionRecord
from bittrue.graph.graph import Output
from bittrue.layers.capture.graph_module import Call, glue_call
from bittrue.layers.capture.tracing import tensors_in
from bittrue.precision.noise import decibels, relative_noise
from bittrue.simulator.builds.hazards import warn_of_uncertain_layers
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.integer_files import standard_model


def quantize(job: Job, portable: bool) -> Int8Conversion:
    """`portable` asks for a file that every build of tflite-micro computes alike."""
    graph = job.graph
    probe = statistics.probe(graph, job.samples)
    scales = ActivationScales(graph, job.samples, job.is_calibrated)
    biases = weights.corrected_biases(graph, probe) if job.is_calibrated else {}
    writer = Int8Writer(graph, scales, biases)
    inputs, outputs = lower(writer)

    if scales.from_samples and not job.is_calibrated:  # noise serves to measure, but not to choose a scale
        origins = listing(dict.fromkeys(node.origin for node in scales.from_samples), 4)
        raise InputError(f"{origins}: the file gives its result no scale. Add --calibration X.npy, some real inputs.")
    if job.qdq_file is not None:
        quantized_in_file = job.qdq_file.layers_with_quantized_weights()
        qdq_notes.note_int8_weights(graph, writer.with_new_weight_scales, quantized_in_file)
        qdq_notes.note_new_scales(graph, scales.from_samples)
    for operator in writer.builder.operators:
        if operator.kind == "TRANSPOSE":
            node_name = operator.outputs[0].name.rpartition("/")[0]
            graph.note(node_name, "it needs its values in another order, which costs a TRANSPOSE")

    metadata = _metadata(graph, inputs, outputs, job.calibration_kind)
    network = writer.builder.finish([port.tensor for port in inputs], [port.tensor for port in outputs], metadata)
    written = make_portable(network) if portable else RewrittenNetwork(network)
    for layer_name, text in written.notes:
        graph.note(layer_name, text)

    network = written.network
    if job.qdq_file is not None:
        network = source_layers.with_source_record(writer, written, job.qdq_file.checksum)
    result = _serialized(network, graph, inputs, outputs, job.calibration_kind)
    warn_of_uncertain_layers(result.model)
    return _with_noise(result, writer, written, probe)


def _metadata(
    graph: FloatGraph, inputs: list[Port], outputs: list[Port], calibration_kind: CalibrationKind | None
) -> dict[str, bytes]:
    """It tells other commands how to encode and decode."""
    tails = [function_names(output.host) for output in graph.outputs]
    coding = {"inputs": [port.order for port in inputs], "outputs": [port.order for port in outputs], "host": tails}
    metadata = {CONVERSION_ENTRY: json.dumps(coding).encode(), DEVICE_ENTRY: graph.target.name.encode()}
    if calibration_kind is not None:
        metadata[calibration_kind.metadata_name] = b"true"
    return metadata


def _serialized(
    network: Network,
    graph: FloatGraph,
    inputs: list[Port],
    outputs: list[Port],
    calibration_kind: CalibrationKind | None,
) -> Int8Conversion:
    content = write_network(network)
    first_tail = function_names(graph.outputs[0].host)
    record = ConversionRecord.of_int8_model(calibration_kind, first_tail)
    model = standard_model(content, TFLITE_MODEL)
    assert model is not None
    return Int8Conversion(
        model=replace(model, conversion=record),
        device=graph.target.name,
        inputs=tuple(map(_encoding, graph.inputs, inputs)),
        outputs=tuple(map(_decoding, graph.outputs, outputs)),
        rewrites=graph.rewrites,
        calibration_kind=calibration_kind,
        _content=content,
    )


def _transposing_calls(order: Shape) -> tuple[Call, ...]:
    is_unchanged = order == tuple(sorted(order))
    return () if is_unchanged else (glue_call(ops.Transpose(order), ()),)


def _encoding(node: Input, port: Port) -> Int8Encoding:
    scale, zero_point = quantization_of(port.tensor)
    offset = -zero_point * scale + 0.0  # adding zero turns a negative zero into a positive one
    return Int8Encoding(node.shape, scale, offset, layout=_transposing_calls(port.order))


def _decoding(output: FloatOutput, port: Port) -> Decoding:
    scale, zero_point = quantization_of(port.tensor)
    is_scalar = not port.order  # the file then has an axis of size 1
    layout = (glue_call(ops.Reshape(()), ()),) if is_scalar else _transposing_calls(transposes.inverse(port.order))
    return Decoding(scale, unit=1, host=output.host, zero_point=zero_point, layout=layout)


def _layer_results(
    result: Int8Conversion, writer: Int8Writer, written: RewrittenNetwork, probe: Samples
) -> list[Tensor]:
    """What each of the writer's layers gives in the written file, as real values in the float model's layout."""
    every_layer = tuple(Output(written.layer_with(layer.result.tensor)) for layer in writer.layers)
    model = type(result.model).of(replace(result.model.graph, outputs=every_layer), result.model.target)
    encoded = [tensor.numpy() for tensor in tensors_in(result.encode(probe))]
    results = []
    for layer, stored in zip(writer.layers, open_engine(model).run(encoded).outputs):
        scale, zero_point = quantization_of(layer.result.tensor)
        integers = stored.reshape(len(stored), -1)[:, layer.result.positions]
        results.append(torch.from_numpy((integers.astype(np.float32) - zero_point) * scale))
    return results


def _with_noise(
    result: Int8Conversion, writer: Int8Writer, written: RewrittenNetwork, probe: Samples
) -> Int8Conversion:
    """The result with the signal-to-noise ratios of its layers and outputs."""
    graph = writer.graph
    measured = zip(writer.layers, _layer_results(result, writer, written, probe))
    by_last_node = {layer.last_node: (layer, found) for layer, found in measured}
    noise: dict[str, float] = {}
    types: dict[str, str] = {}
    taken_names: set[str] = set()
    for node, _, exact in graph.walk(probe):
        if node not in by_last_node:
            continue
        layer, found = by_last_node[node]
        # What a QDQ file cuts off is no noise: its saturation often stands in for a ReLU.
        limits = saturation_after(graph, node)
        name = identifier(layer.node.name, taken_names)
        noise[name] = decibels(relative_noise(exact.clamp(*limits), found.clamp(*limits)))
        types[name] = layer.kind
    outputs = result.without_tails().predict(probe)
    snr = [decibels(relative_noise(exact, found)) for exact, found in zip(graph.run(probe), outputs)]
    return replace(result, noise=noise, types=types, snr=snr)
