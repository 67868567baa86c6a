"""From a standard int8 file to a graph, or to one error that lists all that stands in the way.

Each operator becomes a layer. Its body comes from the operator's function in `READERS`, in the arithmetic of the
target. Its definition is copied from the file.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from bittrue.files import InputError, UnsupportedError, place
from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.files.values import Array
from bittrue.graph import interpreter
from bittrue.graph.definition import Activation, Definition, Operand, Parameter, Variable
from bittrue.graph.graph import Graph, Output
from bittrue.importer.tflite import naming, runtime_limits, variables
from bittrue.importer.tflite.layer_builder import LayerBuilder, NetworkBuilder
from bittrue.importer.tflite.operators import INDEX_TYPES, READERS, signature
from bittrue.importer.tflite.refusals import unreadable
from bittrue.targets.tflite_micro import defects
from bittrue.targets.tflite_micro.target import MicroBuild

_INPUT_TYPES = ("int8", "uint8", "int16", "int32", "float32")
_TAKES_ITS_RESULTS_SHAPE = ("RESHAPE", "TRANSPOSE_CONV")  # as an operand, which Keras has other operators work out
_MOST_LISTED = 200  # refused operators in one message


def _works_out_a_shape(operator: Operator) -> bool:
    """Such operators are skipped, since the file declares every shape."""
    gives_indices = any(tensor.dtype in INDEX_TYPES for tensor in operator.outputs[:1])
    return operator.kind in ("SHAPE", "STRIDED_SLICE", "PACK") and gives_indices


def _obstacle(operator: Operator) -> str | None:
    """Why the operator cannot be read, if it cannot."""
    if operator.kind not in READERS:
        return "bittrue has no such operator"
    if not operator.outputs:
        return "it has no result"
    operands = [tensor for tensor in operator.inputs if tensor is not None]
    if any(tensor.is_sparse for tensor in (*operands, *operator.outputs)):
        return "it has a sparse tensor"
    may_last = variables.LASTING_OPERANDS.get(operator.kind, ())
    others = [tensor for position, tensor in enumerate(operator.inputs) if position not in may_last]
    if any(tensor is not None and tensor.is_variable for tensor in (*others, *operator.outputs)):
        return "it has a variable tensor that is not the state of an LSTM or an SVDF"
    if signature(operator) not in READERS[operator.kind]:
        return f"its types are {signature(operator)}, and bittrue takes {' or '.join(READERS[operator.kind])}"
    return runtime_limits.why_refused(operator)


def _require_readable(network: Network, operators: dict[int, Operator]) -> None:
    refused = []
    lines = []
    for index, operator in operators.items():
        obstacle = _obstacle(operator)
        if obstacle:
            refused.append(operator)
            lines.append(f"{naming.describe(index, operator)}: {obstacle}")
    if refused:
        raise unreadable(network, refused, lines)
    has_known_inputs = all(tensor.dtype in _INPUT_TYPES for tensor in network.inputs)
    if not (network.inputs and network.outputs and operators and has_known_inputs):
        raise InputError("needs an operator, an output, and inputs of int8, uint8, int16, int32 or float32.")


def _operand(builder: NetworkBuilder, operator: Operator, tensor: Tensor | None) -> Operand:
    if tensor is None:
        return None
    if tensor in builder.states:
        initial = Parameter(builder.initial_values[tensor], tensor.scales, tensor.zero_points)
        return Variable(builder.states[tensor].read, initial)
    if tensor in builder.names:
        return Activation(builder.names[tensor], tensor.shape, tensor.dtype == "bool")
    if tensor.data is not None:
        builder.reserve(tensor.data.size)
        return Parameter(
            tensor.values, tensor.scales, tensor.zero_points, tensor.quantized_axis, tensor.dtype == "int4"
        )
    if operator.kind in _TAKES_ITS_RESULTS_SHAPE:
        return Parameter(np.array(operator.outputs[0].shape, np.int32), tensor.scales, tensor.zero_points)
    return None


def _add_operator(builder: NetworkBuilder, index: int, operator: Operator) -> None:
    names = naming.layer_names(index, operator)
    for result_index, name in enumerate(names):
        layer = LayerBuilder(builder, operator, result_index, name)
        layer.finish(READERS[operator.kind][signature(operator)](layer))
    operands = tuple(_operand(builder, operator, tensor) for tensor in operator.inputs)
    results = tuple(Activation(name, y.shape, y.dtype == "bool") for name, y in zip(names, operator.outputs))
    definition = Definition(operator.kind, operator.options, operands, results, index)
    builder.definitions.update(dict.fromkeys(names, definition))


def _require_predictable(operators: dict[int, Operator], target: MicroBuild) -> None:
    """Refuse the layers that this very build stops on, or gets wrong in a way that cannot be simulated."""
    refusals = []
    for index, operator in operators.items():
        for defect in defects.defects_of(operator):
            if target.name in defect.where:
                refusals.append(f"\n  {naming.describe(index, operator)}: {defect.cause}. {defect.remedy}")
    if refusals:
        raise UnsupportedError(
            f"has layers that the device {target.name} stops on or gets wrong unpredictably:"
            f"{''.join(refusals[:_MOST_LISTED])}\n"
            "Change the model so. With --device tflite-micro, inspect shows whether a newer build takes it as it is."
        )


def _on_constant(target: MicroBuild, operator: Operator, constant: Tensor) -> Array:
    """The bytes of the result of an operator of one operand. It is read as a network of its own, and run."""
    values = constant.values
    x, result = replace(constant, data=None), operator.outputs[0]
    graph = to_graph(Network([x, result], [x], [result], [replace(operator, inputs=(x,))], {}), target)
    (declared,) = graph.inputs.values()
    y = interpreter.run(graph, [values.reshape(1, *declared.shape)])[graph.outputs[0].tensor]
    return np.frombuffer(y.astype(np.dtype(result.dtype).newbyteorder("<")).tobytes(), np.uint8)


def to_graph(network: Network, target: MicroBuild) -> Graph:
    numbered = zip(naming.operator_indices(network), network.operators)
    operators = {index: operator for index, operator in numbered if not _works_out_a_shape(operator)}
    operators, left_in_variables = variables.resolve(network, operators, partial(_on_constant, target))
    _require_readable(network, operators)
    builder = NetworkBuilder(network.inputs, target)
    for index, operator in operators.items():
        with place(naming.describe(index, operator)), np.errstate(all="ignore"):
            _add_operator(builder, index, operator)
    variables.assign_states(builder, left_in_variables)
    _require_predictable(operators, target)
    for tensor in network.outputs:
        if tensor not in builder.names:
            raise InputError(f"its output '{tensor.name}' is not computed from its inputs.")
    return builder.finish((Output(builder.names[tensor]) for tensor in network.outputs), builder.states.values())
