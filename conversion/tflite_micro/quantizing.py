"""Quantizing for tflite-micro: the file is written, read back as any other, and measured on the simulator."""

import functools
import json
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.encoding import host_steps
from bittrue.conversion.family import Job
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.graph import FloatGraph, FloatOutput
from bittrue.conversion.float_graph.nodes import Input, Node
from bittrue.conversion.folder import TFLITE_MODEL
from bittrue.conversion.from_onnx import qdq_notes
from bittrue.conversion.from_torch_ao import notes as torch_notes
from bittrue.conversion.noise_meter import Noise, NoiseMeter
from bittrue.conversion.python_text import function_names, identifier
from bittrue.conversion.reference import Reference
from bittrue.conversion.rounding.refitting import refit
from bittrue.conversion.sensor.keeping import SensorInput, with_sensor
from bittrue.conversion.tflite_micro import source_layers, weights
from bittrue.conversion.tflite_micro.coarse_results import refine_accumulators
from bittrue.conversion.tflite_micro.four_bits import note_bits
from bittrue.conversion.tflite_micro.lost_scales import note_lost_scales
from bittrue.conversion.tflite_micro.lowering.int8_builder import quantization_of
from bittrue.conversion.tflite_micro.lowering.sharing import with_shared_weights
from bittrue.conversion.tflite_micro.lowering.whole_graph import Port, lower
from bittrue.conversion.tflite_micro.lowering.writer import Int8Writer
from bittrue.conversion.tflite_micro.portable.rewriting import RewrittenNetwork, make_portable
from bittrue.conversion.tflite_micro.refitting import Int8Network
from bittrue.conversion.tflite_micro.result import Int8Conversion
from bittrue.conversion.tflite_micro.scales import ActivationScales, saturation_after
from bittrue.conversion.tflite_micro.sequences.formulas import choose_plans
from bittrue.files import InputError, listing
from bittrue.files.tflite.metadata import CONVERSION_ENTRY, DEVICE_ENTRY
from bittrue.files.tflite.model import Network, metadata_entry
from bittrue.files.tflite.writer import write_network
from bittrue.graph.conversion_record import ENCODING_ENTRY, CalibrationKind, ConversionRecord
from bittrue.graph.encoding import Encoding, InputEncoding, OutputDecoding
from bittrue.graph.encoding.layout import transposing
from bittrue.graph.graph import Output
from bittrue.graph.model import Model
from bittrue.importer.tflite.coding import to_float_layout
from bittrue.layers.capture.tracing import tensors_in
from bittrue.layers.trainable.module import Trainable
from bittrue.precision.noise import decibels, relative_noise
from bittrue.simulator.builds.hazards import warn_of_uncertain_layers
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.integer_files import standard_model
from bittrue.simulator.training.tflite_file import TFLiteWeights

_NOTED_OPERATORS = {
    "TRANSPOSE": "it needs its values in another order, which costs a TRANSPOSE",
    "GATHER": "it takes GATHER, which every build has but an Edge Impulse SDK with TF_LITE_STATIC_MEMORY",
}


def quantize(job: Job, portable: bool, activation_bits: int) -> Int8Conversion:
    """`portable` asks for a file that every build of tflite-micro computes alike."""
    graph = job.graph
    if job.torch_model is not None and job.weights.bits == 8:
        refine_accumulators(graph)
    probe = statistics.probe(graph, job.samples)
    scales = ActivationScales(graph, job.samples, job.is_calibrated, f"int{activation_bits}")
    choose_plans(graph, probe, scales.dtype)
    weight_format = weights.WeightFormat(int(job.weights.bits), portable)
    parameters = weights.with_corrected_biases(graph, probe, weight_format) if job.is_calibrated else {}
    writer = Int8Writer(graph, scales, weight_format, parameters)
    inputs, outputs = lower(writer)
    refitted = refit(Int8Network(writer, job.quantized_layers), job.samples) if job.is_calibrated else None
    if refitted is not None:
        probe = refitted.unseen
        writer = Int8Writer(graph, scales, weight_format, parameters | refitted.parameters)
        inputs, outputs = lower(writer)

    if scales.from_samples and not job.is_calibrated:  # noise serves to measure, but not to choose a scale
        origins = listing(dict.fromkeys(node.origin for node in scales.from_samples), 4)
        raise InputError(f"{origins}: the model gives its result no scale. Add --calibration X.npy, some real inputs.")
    if job.qdq_file is not None:
        quantized_in_file = job.qdq_file.layers_with_quantized_weights()
        rounded = {node: weight_format.bits_of(node) for node in writer.with_new_weight_scales}
        qdq_notes.note_int8_weights(graph, rounded, quantized_in_file)
        qdq_notes.note_new_scales(graph, scales.from_samples)
    if job.torch_model is not None and (job.torch_model.has_activation_scales or graph.given_weight_scales):
        torch_notes.note_int8_weights(graph, writer.with_new_weight_scales)
        torch_notes.note_new_scales(graph, scales.from_samples)
    note_lost_scales(writer)
    note_bits(writer)
    for operator in writer.builder.operators:
        if operator.kind in _NOTED_OPERATORS:
            node_name = operator.outputs[0].name.rpartition("/")[0]
            graph.note(node_name, _NOTED_OPERATORS[operator.kind])

    metadata = _metadata(graph, inputs, outputs, job.calibration_kind)
    network = writer.builder.finish([port.tensor for port in inputs], [port.tensor for port in outputs], metadata)
    written = make_portable(network) if portable else RewrittenNetwork(network)
    reported_names = _layer_names(writer)
    by_float_name = {
        layer.node.name: reported_names[layer.last_node] for layer in writer.layers if layer.last_node in reported_names
    }
    for float_name, text in written.notes:
        graph.note(by_float_name.get(float_name, float_name), text)

    network = with_shared_weights(written.network)
    if job.qdq_file is not None:
        network = source_layers.with_source_record(writer, written, job.qdq_file.source.checksum)
    meter = NoiseMeter(functools.partial(_noise, writer, written, job.reference, probe))
    result = _serialized(network, graph, inputs, outputs, job.calibration_kind, meter)
    warn_of_uncertain_layers(result.model.integer_model())
    kinds = {layer.last_node: layer.kind for layer in writer.layers}
    return replace(result, types={name: kinds[node] for node, name in reported_names.items()})


def _metadata(
    graph: FloatGraph, inputs: list[Port], outputs: list[Port], calibration_kind: CalibrationKind | None
) -> dict[str, bytes]:
    """The build, the kind of calibration, and the ports' order of axes, by which the source's outputs are paired."""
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
    meter: NoiseMeter,
) -> Int8Conversion:
    # The network's own ports have the final scales, since a portable form may have moved one.
    inputs = [port._replace(tensor=tensor) for port, tensor in zip(inputs, network.inputs)]
    outputs = [port._replace(tensor=tensor) for port, tensor in zip(outputs, network.outputs)]
    encodings = [with_sensor(_encoding(node, port), node) for node, port in zip(graph.inputs, inputs)]
    encoding = Encoding(tuple(encodings), tuple(map(_decoding, graph.outputs, outputs)))
    metadata = network.metadata | {ENCODING_ENTRY: metadata_entry(encoding.to_text().encode())}
    content = write_network(replace(network, metadata=metadata))
    model = standard_model(content, TFLITE_MODEL)
    assert model is not None
    model = replace(model, conversion=ConversionRecord.of_encoding(calibration_kind, encoding))
    return Int8Conversion(
        model=Trainable(TFLiteWeights(model, name=None)),
        device=graph.target.name,
        encoding=encoding,
        rewrites=graph.rewrites,
        calibration_kind=calibration_kind,
        meter=meter,
    )


def _encoding(node: Input, port: Port) -> InputEncoding:
    """Ties round as in TFLite's QUANTIZE."""
    if node.index_counts is not None:
        counts = tuple(node.index_counts.flatten().tolist())
        counts = counts[:1] if len(set(counts)) == 1 else counts
        return InputEncoding(node.shape, None, dtype="int32", layout=transposing(port.order), counts=counts)
    scale, zero_point = quantization_of(port.tensor)
    layout = transposing(port.order)
    dtype = port.tensor.dtype
    encoding = InputEncoding(node.shape, scale, zero_point=zero_point, ties="away", dtype=dtype, layout=layout)
    if not isinstance(node, SensorInput):
        return encoding
    kept = node.encoding
    return replace(
        encoding, scale=kept.scale if isinstance(kept.scale, list) else scale, origin=kept.origin, axis=kept.axis
    )


def _decoding(output: FloatOutput, port: Port) -> OutputDecoding:
    scale, zero_point = quantization_of(port.tensor)
    shape = tuple(output.node.shape[axis] for axis in port.order) or (1,)
    host = host_steps(output.host, output.node.shape)
    return OutputDecoding(shape, scale, zero_point, layout=to_float_layout(port.order), host=host)


def _layer_results(
    result: Int8Conversion, writer: Int8Writer, written: RewrittenNetwork, probe: Samples
) -> list[Tensor]:
    """What each of the writer's layers gives in the written file, as real values in the float model's layout."""
    every_layer = tuple(Output(written.layer_with(layer.result.tensor)) for layer in writer.layers)
    converted = result.model.integer_model()
    model = Model.of(replace(converted.graph, outputs=every_layer), converted.target)
    encoded = [tensor.numpy() for tensor in tensors_in(result.encode(probe))]
    results = []
    for layer, stored in zip(writer.layers, open_engine(model).run(encoded).outputs):
        scale, zero_point = quantization_of(layer.result.tensor)
        integers = stored.reshape(len(stored), -1)[:, layer.result.positions]
        results.append(torch.from_numpy((integers.astype(np.float32) - zero_point) * scale))
    return results


def _layer_names(writer: Int8Writer) -> dict[Node, str]:
    """What reports call each layer, by its last node, in the order of the float graph."""
    layers = {layer.last_node: layer for layer in writer.layers}
    taken_names: set[str] = set()
    return {node: identifier(layers[node].node.name, taken_names) for node in writer.graph.nodes if node in layers}


def _noise(
    writer: Int8Writer, written: RewrittenNetwork, reference: Reference, probe: Samples, result: Int8Conversion
) -> Noise:
    """The signal-to-noise ratios of the result's layers and outputs."""
    graph = writer.graph
    measured = zip(writer.layers, _layer_results(result, writer, written, probe))
    by_last_node = {layer.last_node: found for layer, found in measured}
    noise: dict[str, float] = {}
    names = _layer_names(writer)
    for node, exact in reference.layer_results(graph, probe):
        if node not in by_last_node:
            continue
        found = by_last_node[node]
        # What a QDQ file cuts off is no noise: its saturation often stands in for a ReLU.
        limits = saturation_after(graph, node)
        noise[names[node]] = decibels(relative_noise(exact.clamp(*limits), found.clamp(*limits)))
    outputs = [y.cpu() for y in result.without_tails().predict(probe)]
    snr = [decibels(relative_noise(exact, found)) for exact, found in zip(reference.outputs(graph, probe), outputs)]
    return Noise(noise, snr)
