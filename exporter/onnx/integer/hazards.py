"""Finding a form that an earlier bittrue wrote into ONNX files, and that ONNX Runtime computes wrongly on Arm64.

The form has int8 weights of -128 under uint8 activations. `pairs.py` explains when their products overflow.
Today's exports avoid it, but older files and golden sets still hold it, and a mismatch on them needs explaining.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto, numpy_helper

from bittrue.exporter.onnx.integer import pairs
from bittrue.files import listing, onnx_metadata

# Which of an operator's inputs holds the weights, and which the activations' zero point.
_WEIGHT_INPUT = {"QLinearConv": 3, "MatMulInteger": 1}
_ZERO_POINT_INPUT = 2


def _overflows_on_arm(node: onnx.NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    if node.op_type not in _WEIGHT_INPUT or len(node.input) <= _ZERO_POINT_INPUT:
        return False
    weight_tensor = constants.get(node.input[_WEIGHT_INPUT[node.op_type]])
    zero_point_tensor = constants.get(node.input[_ZERO_POINT_INPUT])
    if weight_tensor is None or zero_point_tensor is None:
        return False
    if weight_tensor.data_type != TensorProto.INT8 or zero_point_tensor.data_type != TensorProto.UINT8:
        return False
    weight = numpy_helper.to_array(weight_tensor)
    zero_point = numpy_helper.to_array(zero_point_tensor)
    if weight.size == 0 or zero_point.size != 1:
        return False
    outputs_first = weight.T if node.op_type == "MatMulInteger" else weight
    return pairs.wraps_on_arm(outputs_first, zero_point.item())


def _layer_name(node: onnx.NodeProto) -> str:
    """An export names each layer's weights `LAYER.weight`."""
    weight_name = node.input[_WEIGHT_INPUT[node.op_type]]
    return weight_name.rsplit(".weight", 1)[0]


def find(model: onnx.ModelProto) -> tuple[str, ...]:
    """A sentence for each hazard, with its remedy. Other tools' files are not judged."""
    if onnx_metadata.properties(model).get("mode") != "integer":
        return ()
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [_layer_name(node) for node in model.graph.node if _overflows_on_arm(node, constants)]
    if not layers:
        return ()
    return (
        f"An earlier bittrue exported this file, with weights of -128 in {listing(layers)} in a form that ONNX Runtime "
        "computes wrongly on Arm64: export it again, or for a golden set run `bittrue golden update`.",
    )
