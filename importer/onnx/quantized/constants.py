"""Computes the nodes that do not depend on the inputs. ONNX Runtime does the work, as when it loads the file."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from bittrue.files import InputError, onnx_sessions, onnx_tensors
from bittrue.files.values import MAX_TENSOR_VALUES, Array
from bittrue.importer.onnx.quantized.call import Call
from bittrue.importer.onnx.quantized.tensors import Constant, NotExactError, StoredConstant, Tensor

_IR_VERSION = 10
MOVES = frozenset({"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Split"})
_OTHERS = frozenset(
    {"Constant", "ConstantOfShape", "Concat", "Expand", "Range", "Tile", "Pad", "Cast", "CastLike", "Where", "Equal"}
    | {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Clip", "Pow", "Sqrt", "Reciprocal"}
    | {"Floor", "Ceil", "Round", "Less", "Greater", "Not", "And", "Or", "Shape", "Size", "ReduceProd"}
)
FOLDABLE = MOVES | _OTHERS


def run_node(call: Call, operands: Sequence[Array | None]) -> list[Array]:
    """The results of the call's operator for these operands. Their sizes are checked before it runs."""
    names = ["" if values is None else f"x{index}" for index, values in enumerate(operands)]
    tensors = [onnx_tensors.from_array(values, name) for name, values in zip(names, operands) if values is not None]
    results = [f"y{index}" for index in range(call.result_count)]
    node = helper.make_node(call.kind, names, results, **call.attributes)
    graph = helper.make_graph([node], "constant", [], list(map(helper.make_empty_tensor_value_info, results)), tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", call.opset)], ir_version=_IR_VERSION)

    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    for port in inferred.graph.output:
        if math.prod(axis.dim_value for axis in port.type.tensor_type.shape.dim) > MAX_TENSOR_VALUES:
            raise InputError(f"its result is past the limit of {MAX_TENSOR_VALUES:,} values.")
    return onnx_sessions.session(model, threads=1, optimize=False).run(None, {})


def fold(call: Call) -> list[Tensor]:
    """For a node with only constant operands. Weights that are moved after dequantizing keep their integers."""
    if "value" in call.attributes and call.kind == "Constant":
        return [Constant(onnx_tensors.to_array(call.attributes["value"]))]
    if call.kind not in FOLDABLE:
        raise NotExactError("it computes a constant, which bittrue does not do for this operator")
    operands = [call.constant(index) for index in range(len(call.operands))]
    if call.kind == "Cast":  # the runtime's Python interface lacks the types of 4 bits
        assert operands[0] is not None
        return [Constant(operands[0].astype(helper.tensor_dtype_to_np_dtype(call.attributes["to"])))]
    results = run_node(call, operands)
    first = call.optional(0)
    if call.kind not in MOVES or not isinstance(first, Constant) or first.stored is None:
        return [Constant(values) for values in results]
    stored = first.stored
    arrays = (stored.integers, stored.scales, stored.zero_points)
    moved = [run_node(call, [np.array(array), *operands[1:]]) for array in arrays]
    return [Constant(values, StoredConstant(*parts)) for values, *parts in zip(results, *moved)]


def shape_of(call: Call) -> Tensor:
    sizes = np.array(call.shape(), np.int64)
    sizes[:1] *= call.batch.size
    return Constant(sizes[call.attributes.get("start", 0) : call.attributes.get("end")])
