"""Small ONNX files, written node by node."""

import numpy as np
import onnx
from onnx import helper

from bittrue.files import onnx_tensors


def node(kind, inputs, output, **attributes):
    """`inputs` is one text, with a dash for an operand that is left out."""
    names = [name.strip("-") for name in inputs.split()]
    is_standard = onnx.defs.has(kind) and "channels_last" not in attributes
    return helper.make_node(kind, names, [output], domain=None if is_standard else "com.microsoft", **attributes)


def saved(path, nodes, constants, shape, input_type=np.float32, opset=17):
    """A file from `x`, which has a free batch and this shape, to `y`."""
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(input_type)), ["n", *shape])
    tensors = [onnx_tensors.from_array(np.asarray(values), name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "network", [x], [helper.make_empty_tensor_value_info("y")], tensors)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path
