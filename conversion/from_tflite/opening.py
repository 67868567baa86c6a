"""From a float TFLite file, or its C array, to its `SourceFile`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from bittrue.conversion.from_onnx.source_file import Original, SourceFile
from bittrue.conversion.from_tflite import dilations, forms, lstm
from bittrue.files import InputError, PathLike, UnsupportedError, onnx_metadata, place, reading
from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.files.tflite.reader import read_network
from bittrue.files.tflite.writer import write_network
from bittrue.files.values import Array
from bittrue.graph import in_onnx
from bittrue.importer.source import tflite_content
from bittrue.importer.tflite import naming
from bittrue.importer.tflite.float_forms import OnnxWriter
from bittrue.simulator.engines.litert.float_file import FloatTFLiteFile
from bittrue.targets.tflite_micro.arithmetic import ACTIVATION_LIMITS

_QUANTIZED = ("int4", "int8", "uint8", "int16")
_READ_ONLY_SHAPES = ("SHAPE", "RANK", "ZEROS_LIKE")
_MOST_LISTED = 50
_MOVES = ("Transpose", "Reshape", "Squeeze")  # the nodes that stand around the one that does an operator's work

_HYBRID_NOTE = "its weights are quantized already, and the model is taken as the float one with those very weights"
_STATE_NOTE = "each inference starts its LSTM from zeros, as the file does only after its variables are reset"
_UNCLIPPED_NOTE = "its LSTM's clipping of the cell state is left out, since that changes no calibration input's result"
_CLIPPED_NOTE = "its LSTM is written out in plain layers, to keep its clipping of the cell state"
_NEGLIGIBLE_CHANGE = 1e-5  # of a hidden state, whose values lie within -1..1
_CAUSES = {
    "WHILE": "it is a loop. Give a Keras recurrent layer unroll=True, and convert it to TFLite again.",
    "VAR_HANDLE": "it keeps a state. Convert the model without streaming, or make the state an input and an output.",
    "DENSIFY": "its weights are sparse. Convert the Keras model to TFLite without EXPERIMENTAL_SPARSITY.",
}
_NO_FORM = "bittrue converts no such operator. Cut the model ahead of it, and do that step on the host."


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype in _QUANTIZED and bool(tensor.scale)


def _varying_operators(network: Network) -> dict[int, Operator]:
    """Those that depend on the values of the inputs, by their index. The others work out shapes and weights."""
    varying = {*network.inputs}
    operators = {}
    for index, operator in enumerate(network.operators):
        has_state = operator.kind == "VAR_HANDLE"
        if has_state or (operator.kind not in _READ_ONLY_SHAPES and not varying.isdisjoint(operator.inputs)):
            operators[index] = operator
            varying.update(operator.outputs)
    return operators


def _require_convertible(network: Network) -> None:
    operators = _varying_operators(network)
    if any(_is_quantized(tensor) for operator in operators.values() for tensor in operator.outputs):
        raise InputError(
            "has quantized activations, and convert is for float models. Other commands, such as run and inspect, "
            "take a fully quantized file as it is. If it is quantized only in part, give the float file."
        )
    if not network.inputs or not all(tensor.shape and min(tensor.shape) for tensor in network.inputs):
        raise InputError("needs inputs with a batch axis. Convert the Keras model to TFLite with one.")
    lines = []
    for index, operator in enumerate(network.operators):
        lacks_form = index in operators and operator.kind not in forms.FORMS | forms.WITH_SEVERAL_RESULTS
        if lacks_form or operator.kind in _CAUSES:
            lines.append(f"\n  {naming.describe(index, operator)}: {_CAUSES.get(operator.kind, _NO_FORM)}")
    if lines:
        raise UnsupportedError(f"cannot be converted:{''.join(lines[:_MOST_LISTED])}")


def _hybrid_weights(network: Network) -> set[Tensor]:
    """The quantized constants that operators on floats read themselves, as dynamic-range quantization has it."""
    operands = {tensor for operator in _varying_operators(network).values() for tensor in operator.inputs}
    return {tensor for tensor in operands if tensor is not None and tensor.data is not None and _is_quantized(tensor)}


def _dequantize_in_place(weights: Tensor) -> None:
    by_channel = [-1 if axis == weights.quantized_axis else 1 for axis in range(len(weights.shape))]
    zero_points = weights.zero_points if len(weights.zero_points) else np.zeros(1)
    real = (weights.values - zero_points.reshape(by_channel)) * weights.scales.reshape(by_channel)
    weights.data = Tensor.constant(weights.name, real.astype(np.float32)).data
    weights.dtype = "float32"
    weights.set_quantization([])


def _settle_shapes_and_constants(network: Network, litert: FloatTFLiteFile) -> None:
    """Give each result its true shape, and those that do not depend on the inputs their values, in place."""
    varying = {tensor for operator in _varying_operators(network).values() for tensor in operator.outputs}
    results = [tensor for operator in network.operators for tensor in operator.outputs]
    inputs = [np.zeros(tensor.shape, tensor.dtype) for tensor in network.inputs]
    for tensor, values in zip(results, litert.run_once(inputs, results)):
        tensor.shape = values.shape
        if tensor not in varying:
            tensor.data = Tensor.constant(tensor.name, values).data


def _write_operator(writer: OnnxWriter, index: int, operator: Operator) -> None:
    first_node = len(writer.nodes)
    if operator.kind in forms.WITH_SEVERAL_RESULTS:
        results = forms.WITH_SEVERAL_RESULTS[operator.kind](writer, operator)
    else:
        results = [forms.FORMS[operator.kind](writer, operator)]
    # An LSTM's fused activation is that of its cell.
    activation = 0 if operator.kind == lstm.KIND else operator.options.get("fusedActivationFunction", 0)
    if activation not in ACTIVATION_LIMITS:
        raise UnsupportedError("its fused activation is no ReLU. Make it an operator of its own.")
    for tensor, result in zip(operator.outputs, results):
        writer.names[tensor] = writer.reshape(writer.clip(result, *ACTIVATION_LIMITS[activation]), tensor.shape)

    # Layers and messages are named after the nodes. The one that does the work gets the operator's own name.
    name = f"{operator.kind.lower()}_{index}"
    nodes = sorted(writer.nodes[first_node:], key=lambda node: node.op_type in _MOVES)
    for position, node in enumerate(nodes):
        node.name = f"{name}_part{position}" if position else name


def _translated(network: Network) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """The graph, and the file's tensor for each of the graph's that has one."""
    operators = _varying_operators(network)
    stored_shapes = {tensor: tensor.shape for tensor in network.tensors}
    writer = OnnxWriter({tensor: f"input{index}" for index, tensor in enumerate(network.inputs)})
    for index, operator in dilations.with_dilations(operators, network.outputs).items():
        with place(naming.describe(index, operators[index])):
            _write_operator(writer, index, operator)

    inputs = []
    for tensor in network.inputs:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        inputs.append(helper.make_tensor_value_info(writer.names[tensor], element_type, tensor.shape))
    tensors = {name: tensor for tensor, name in writer.names.items() if tensor.shape == stored_shapes[tensor]}
    outputs = []
    for index, tensor in enumerate(network.outputs):
        name = f"output{index}"
        writer.nodes.append(helper.make_node("Identity", [writer.name_of(tensor)], [name]))
        outputs.append(helper.make_empty_tensor_value_info(name))
        tensors[name] = tensor
    graph = helper.make_model(
        helper.make_graph(writer.nodes, "translation", inputs, outputs, writer.constants),
        opset_imports=[helper.make_opsetid("", onnx_metadata.OPSET)],
        ir_version=onnx_metadata.IR_VERSION,
    )
    return graph, tensors


def _run_original(
    litert: FloatTFLiteFile, tensors: Mapping[str, Tensor], names: Sequence[str], batch: Sequence[Array]
) -> dict[str, Array]:
    own_names = [name for name in names if name in tensors]
    return dict(zip(own_names, litert.run(batch, [tensors[name] for name in own_names])))


def open_tflite(path: PathLike) -> SourceFile:
    content = tflite_content(path)
    notes = []
    with reading(path, "a TFLite model"), place(path):
        network = read_network(content)
        _require_convertible(network)
        hybrid_weights = _hybrid_weights(network)
        if hybrid_weights:  # LiteRT would round the activations at each layer, which would hide a misreading
            for weights in hybrid_weights:
                _dequantize_in_place(weights)
            content = write_network(replace(network, metadata={}))
            notes.append(_HYBRID_NOTE)
    if any(operator.kind == lstm.KIND for operator in network.operators):
        notes.append(_STATE_NOTE)

    litert = FloatTFLiteFile(content, network, path)
    if not any(map(lstm.may_clip_cell_state, network.operators)):
        return _source_file(path, network, litert, notes)
    source = _source_file(path, network, litert, [*notes, _CLIPPED_NOTE])
    return replace(source, simplified=functools.partial(_without_clipping, path, content, notes))


def _source_file(path: PathLike, network: Network, litert: FloatTFLiteFile, notes: Sequence[str]) -> SourceFile:
    with reading(path, "a TFLite model"):
        _settle_shapes_and_constants(network, litert)
        with place(path):
            graph, tensors = _translated(network)
    original = Original("LiteRT", functools.partial(_run_original, litert, tensors))
    return SourceFile(path, graph, in_onnx.checksum(graph), original, notes)


def _without_clipping(
    path: PathLike, content: bytes, notes: Sequence[str], batch: Sequence[Array]
) -> SourceFile | None:
    """The file with LSTMs that do not clip, which convert with less noise. None if any input's result would change."""

    def lstm_results(content: bytes) -> list[Array]:
        network = read_network(content)
        results = [operator.outputs[0] for operator in network.operators if operator.kind == lstm.KIND]
        return FloatTFLiteFile(content, network, path).run(batch, results)

    network = read_network(content)
    for operator in network.operators:
        if operator.kind == lstm.KIND:
            operator.options["cellClip"] = 0.0
    unclipped = write_network(replace(network, metadata={}))
    for before, after in zip(lstm_results(content), lstm_results(unclipped)):
        if np.abs(before - after).max() > _NEGLIGIBLE_CHANGE:
            return None
    network = read_network(unclipped)
    return _source_file(path, network, FloatTFLiteFile(unclipped, network, path), [*notes, _UNCLIPPED_NOTE])
