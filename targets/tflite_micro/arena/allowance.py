"""The size that generated code gives its arena: a close one where there is an estimate, and else a generous one.

The *allowance* is meant to suffice for the reference kernels and CMSIS-NN, on 32-bit and 64-bit cores, with any types
and any state. It rounds every record of the runtime up, and gives each kernel the largest buffers of any of its forms.
"""

import math

from bittrue.files.tflite.model import Network, Operator
from bittrue.targets.tflite_micro.arena import estimate
from bittrue.targets.tflite_micro.arena.kernels import KERNELS, Core, Kernel
from bittrue.targets.tflite_micro.arena.planner import head_bytes, round_up

_MARGIN = 1024  # over an estimate, for versions whose records are a little larger
_RUNTIME_BYTES = 4096
_BYTES_PER_TENSOR = 128
_BYTES_PER_OPERATOR = 512
_MOST_LOOKUPS = 4  # of a tensor's description while a kernel is prepared, counted in the sizes of a 32-bit core
_INT64 = 8
_SOFTMAX_TABLES = 2 * 513 * 2  # for int16
_LSTM_DATA = 1024
_LSTM_SUMS = 8  # CMSIS-NN keeps so many sums of weights for each unit


def measured_bytes(network: Network) -> dict[Core, int]:
    """The size for CMSIS-NN on each core. Empty if the network has a kernel whose buffers were not measured there."""
    if not estimate.can_estimate(network) or any(operator.kind == "BATCH_MATMUL" for operator in network.operators):
        return {}
    return {core: estimate.estimate_arena(network, core).sufficient_bytes + _MARGIN for core in Core}


def _values_in(operator: Operator, operand: int) -> int:
    tensor = operator.inputs[operand]
    return 0 if tensor is None else math.prod(tensor.shape)


def _lasting_bytes(operator: Operator) -> int:
    kernel = KERNELS.get(operator.kind, Kernel())
    size = max(sum(map(round_up, kernel.requests(operator, core).persistent)) for core in Core)
    match operator.kind:
        case "SOFTMAX":
            size += _SOFTMAX_TABLES
        case "ASSIGN_VARIABLE":
            size += sum(estimate.tensor_bytes(tensor) for tensor in operator.inputs[1:] if tensor is not None)
        case "SVDF":  # a sum for each row of weights
            size += _INT64 * sum(tensor.shape[0] for tensor in operator.inputs[1:2] if tensor is not None)
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            size += _LSTM_DATA + _LSTM_SUMS * round_up(_INT64 * operator.outputs[0].shape[-1])
    return size


def _scratch_bytes(operator: Operator) -> int:
    kernel = KERNELS.get(operator.kind, Kernel())
    operands = [tensor for tensor in operator.inputs if tensor is not None]
    has_int16 = any(tensor.dtype == "int16" for tensor in operands)
    widening = 2 if has_int16 else 1
    size = widening * max(sum(map(round_up, kernel.requests(operator, core).scratch)) for core in Core)
    size += sum(math.prod(tensor.shape) for tensor in operands if tensor.dtype == "int4")  # they are unpacked
    match operator.kind:
        case "CONV_2D" | "DEPTHWISE_CONV_2D":  # the kernels for int16 and int4 copy windows even of one pixel
            size += _INT64 * round_up(_values_in(operator, 1) // operands[1].shape[0])
        case "TRANSPOSE_CONV":  # the reference kernel keeps every sum, and a widened copy of the bias
            result = operator.outputs[0]
            size += 4 * widening * math.prod(result.shape) + _INT64 * result.shape[-1]
        case "BATCH_MATMUL" | "FULLY_CONNECTED":
            size += _INT64 * max(operator.outputs[0].shape[-2:], default=1)
        case "SVDF":
            size += 2 * _INT64 * _values_in(operator, 4)
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            size += 2 * _INT64 * round_up(_values_in(operator, 19))
    return size


def _subgraph_bytes(network: Network) -> int:
    head = head_bytes(estimate.tensor_buffers(network, estimate.offline_plan(network)))
    if estimate.can_estimate(network):
        head = max(head, *(estimate.estimate_arena(network, core).head_bytes for core in Core))
    head += head // 8  # the greedy planner can do worse when it has other buffers to place
    head += max(map(_scratch_bytes, network.operators), default=0)

    tail = _BYTES_PER_TENSOR * len(network.tensors) + _BYTES_PER_OPERATOR * len(network.operators)
    tail += sum(map(_lasting_bytes, network.operators))
    tail += sum(estimate.tensor_bytes(tensor) for tensor in network.tensors if tensor.is_variable)
    descriptions = (sum(map(estimate.description_bytes, estimate.touched_tensors(op))) for op in network.operators)
    return head + tail + _MOST_LOOKUPS * max(descriptions, default=0)


def allowance_bytes(network: Network) -> int:
    """For a network that the importer accepts."""
    return round_up(_RUNTIME_BYTES + sum(map(_subgraph_bytes, (network, *network.further_subgraphs))), 1024)
