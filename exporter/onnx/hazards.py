"""Forms that an earlier bittrue wrote into ONNX files, and that some CPUs compute wrongly."""

import onnx
from onnx import numpy_helper

from bittrue.exporter.onnx.integer import pairs
from bittrue.files import listing, onnx_metadata

# Where each operator has its weights. Both have the activations' zero point as input 2.
_WEIGHT_INPUT = {"QLinearConv": 3, "MatMulInteger": 1}


def _layers_that_wrap(graph: onnx.GraphProto) -> list[str]:
    constants, layers = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        if node.op_type not in _WEIGHT_INPUT or len(node.input) < 3:
            continue
        weight, zero = (constants.get(node.input[index]) for index in (_WEIGHT_INPUT[node.op_type], 2))
        if weight is None or zero is None or (weight.data_type, zero.data_type) != (weight.INT8, zero.UINT8):
            continue
        values, offsets = numpy_helper.to_array(weight), numpy_helper.to_array(zero)
        values = values.T if node.op_type == "MatMulInteger" else values
        if values.size and offsets.size == 1 and pairs.wraps_on_arm(values, offsets.item()):
            layers.append(weight.name.rsplit(".weight", 1)[0])
    return layers


def find(model: onnx.ModelProto) -> tuple[str, ...]:
    """A sentence for each hazard, with its remedy. Other tools' files are not judged."""
    layers = _layers_that_wrap(model.graph) if onnx_metadata.properties(model).get("mode") == "integer" else []
    if not layers:
        return ()
    return (
        f"An earlier bittrue exported this file, with weights of -128 in {listing(layers)} in a form that ONNX Runtime "
        "computes wrongly on Arm64: export it again, or for a golden set run `bittrue golden update`.",
    )
