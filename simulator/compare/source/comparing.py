"""Runs a converted TFLite file and a quantized ONNX file on the same inputs, both in the simulator.

The source is computed as the device `onnxruntime`, so the answer does not depend on this CPU. Layers are paired only by
the record that `convert` wrote, and only if that is of this very source.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx

from bittrue.files import InputError, PathLike, UnsupportedError, listing, onnx_metadata, place, reading
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.tflite.reader import read_network
from bittrue.files.tflite.source_record import SourceRecord
from bittrue.files.values import Batch, split
from bittrue.graph import in_onnx
from bittrue.graph.model import Model
from bittrue.importer.onnx.quantized.reading import QuantizedFile, read_quantized
from bittrue.importer.onnx.quantized.refusals import is_quantized
from bittrue.importer.tflite.coding import Ports, ports_of
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.compare.source import pairs
from bittrue.simulator.compare.source.pairs import Pair
from bittrue.simulator.compare.source.results import SourceCheck
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.engines.opening_files import is_tflite_file

_WORKING_VALUES = 2**23  # in all layers of one piece together
_WITHOUT_SIMULATION = (
    "convert prints each layer's noise against it, and bittrue evaluate MODEL --float FILE scores the two side by side."
)
_NOT_THE_SOURCE = "the model does not record that it was converted from this very file"


@dataclass(frozen=True)
class SourceFile:
    path: PathLike
    file: onnx.ModelProto
    ports: Ports  # of the converted model
    record: SourceRecord | None  # if the model was converted from this very file


def find_source(model: Model, path: PathLike) -> SourceFile | None:
    """The file, if the model is a converted TFLite file and this is an ONNX file that takes its real data.

    None for any other file, such as an export of the model. That takes the model's own int8, also without its labels.
    """
    if not isinstance(model.file, StandardFile) or not model.file.is_converted or is_tflite_file(path):
        return None
    file = read_onnx(path)
    if onnx_metadata.properties(file):
        return None
    with reading(model.file.name, "a TFLite model"):
        network = read_network(model.file.content)
        ports = ports_of(network)
        record = SourceRecord.found_in(network)
    with reading(path, "an ONNX model"):
        is_recorded = record is not None and record.is_of(in_onnx.checksum(file))
    constants = {tensor.name for tensor in file.graph.initializer}
    input_types = {port.type.tensor_type.elem_type for port in file.graph.input if port.name not in constants}
    if input_types == {onnx.TensorProto.INT8} and not is_recorded:
        return None
    return SourceFile(path, file, ports, record if is_recorded else None)


def _simulated(source: SourceFile) -> QuantizedFile:
    if not is_quantized(source.file.graph.node):
        raise UnsupportedError(
            f"{source.path}: is no statically quantized file, so it has no integers to compare. {_WITHOUT_SIMULATION}"
        )
    inputs = source.ports.inputs
    try:
        simulated = read_quantized(source.file, source.path, [tuple(port.float_shape for port in inputs)])
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}\nSo it cannot be compared in steps. {_WITHOUT_SIMULATION}") from error
    model = simulated.model
    with place(source.path):
        counts = (len(model.input_shapes), len(model.output_shapes))
        if counts != (len(inputs), len(source.ports.outputs)):
            raise InputError(
                f"it has {counts[0]} input(s) and {counts[1]} output(s), unlike the model. "
                "Give the file that was converted."
            )
        for index, (shape, port) in enumerate(zip(model.input_shapes, inputs)):
            pairs.require_same_shape(f"input {index}", shape, port)
    return simulated


def _layer_pairs(model: Model, simulated: QuantizedFile, record: SourceRecord | None) -> list[Pair]:
    """In the source's order. A layer that the source repeats under several names counts once."""
    found = [pairs.layer_pair(model, simulated, layer) for layer in (record.layers if record else ())]
    by_source_layer = {pair.distance.source_name: pair for pair in reversed(found) if pair is not None}
    return [by_source_layer[name] for name in simulated.layers if name in by_source_layer]


def _pair_ahead_of_host(model: Model, simulated: QuantizedFile, record: SourceRecord | None, index: int) -> Pair | None:
    """For an output that stops before calls that are left to the host."""
    if record is None or index >= len(record.outputs):
        return None
    layer = next((layer for layer in record.layers if layer.tensor == record.outputs[index]), None)
    pair = None if layer is None else pairs.layer_pair(model, simulated, layer, "output")
    if pair is not None:
        pair.distance.name = f"output{index}"
    return pair


def _output_pairs(model: Model, source: SourceFile, simulated: QuantizedFile, check: SourceCheck) -> list[Pair]:
    """Also tells the check of each output that cannot be equal, or cannot be compared."""
    found = []
    for index, (port, host_calls) in enumerate(zip(source.ports.outputs, source.ports.left_out)):
        name = f"output{index}"
        pair: Pair | None
        if host_calls:
            pair = _pair_ahead_of_host(model, simulated, source.record, index)
        else:
            pair = pairs.output_pair(simulated, index, port)
        if pair is None:
            check.unchecked.append(
                f"{name} stops before {listing(host_calls)}, and the source has no integers that are known to stand "
                "there. Convert this file without those last operators."
            )
            continue
        found.append(pair)
        if pair.mismatch:
            check.faults.append(f"{name} cannot be the source's: {pair.mismatch}.")
        if host_calls:
            check.notes.append(f"{name} is compared ahead of {listing(host_calls)}, which is left to the host.")
        elif simulated.model.hosted[index]:
            check.notes.append(
                f"The figures for {name} are inexact: the source ends in float operators, run on this CPU."
            )
    return found


def _explain_layers(check: SourceCheck, source: SourceFile, simulated: QuantizedFile, layers: list[Pair]) -> None:
    if source.record is None:
        check.notes.append(f"No layers are compared, since {_NOT_THE_SOURCE}. Convert it again to see them.")
        return
    paired = {pair.distance.source_name for pair in layers}
    kinds = {layer.name: layer.kind for layer in simulated.model.graph.layers}
    only_convert = ("QuantizeLinear", "DequantizeLinear", "Cast")
    check.unpaired = [name for name in simulated.layers if name not in paired and kinds[name] not in only_convert]
    if check.unpaired:
        check.notes.append(
            f"Not compared, as the model has no layer that is known to hold it: {listing(check.unpaired, 8)}."
        )
    for pair in layers:
        if pair.mismatch:
            check.notes.append(f"{pair.distance.name} is rounded to the source's steps: {pair.mismatch}.")


def compare(model: Model, batches: Iterable[Batch], source: SourceFile) -> Comparison:
    """`batches` are the converted model's own int8 inputs. The source gets the real values that they stand for."""
    simulated = _simulated(source)
    check = SourceCheck(f"{source.path}, as {simulated.model.target.name}")
    layers = _layer_pairs(model, simulated, source.record)
    _explain_layers(check, source, simulated, layers)
    with place(source.path):
        compared = [*layers, *_output_pairs(model, source, simulated, check)]
    check.tensors += [pair.distance for pair in compared]

    rows = min(each.rows_within(_WORKING_VALUES, every_layer=True) for each in (model, simulated.model))
    count = 0
    for batch in (piece for given in batches for piece in split(given, rows)):
        inputs = enumerate(zip(source.ports.inputs, batch))
        real = tuple(pairs.source_input(simulated.model, index, port, encoded) for index, (port, encoded) in inputs)
        expected = simulated.model.simulate(real, layers=True)
        actual = model.simulate(batch, layers=True)
        for pair in compared:
            pair.distance.add(*pair.values(expected, actual), first_input=count)
        count += len(batch[0])
    return Comparison([check], count)
