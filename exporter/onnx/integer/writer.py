"""A whole graph as an exact ONNX file: its inputs, a form for each operation, and its outputs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx

from bittrue.exporter.onnx.builder import declare
from bittrue.exporter.onnx.integer import float_forms, general_forms, kernel_forms, lookup_forms, shift_forms
from bittrue.exporter.onnx.integer.pairs import Saturating
from bittrue.exporter.onnx.integer.stored import IntegerBuilder, Stored, natural_offset, offset_dtype
from bittrue.files import onnx_metadata, place
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Output
from bittrue.graph.ops import Value
from bittrue.graph.passes import rewrites
from bittrue.graph.passes.shift_arithmetic import has_plain_inputs

Form = Callable[..., Stored | None]


def _move(builder: IntegerBuilder, op: ops.Op, result: Value, x: Stored) -> Stored:
    if isinstance(op, ops.Pad) and x.is_offset and op.value + x.offset < 0:
        x = replace(x, name=builder.convert(x, np.uint8, 128), offset=128)
    if isinstance(op, ops.Pad) and np.dtype(x.dtype) == np.int16:  # for which ONNX Runtime has no Pad
        x = replace(x, name=builder.cast(x.name, np.int32), dtype=np.int32)
    return replace(x, name=builder.move(op, x.name, dtype=x.dtype, offset=x.offset), value=result)


def _concat(builder: IntegerBuilder, op: ops.Concat, result: Value, *parts: Stored) -> Stored:
    """Parts that are held in different ways are first brought to one."""
    if builder.float_kernels and result.dtype == "int8":
        joined = Stored.unsigned("", result)
    elif any(part.is_offset for part in parts):
        joined = Stored("", result, offset_dtype(result), natural_offset(result))
    else:
        joined = Stored("", result, result.dtype)
    names = [builder.convert(part, joined.dtype, joined.offset) for part in parts]
    return replace(joined, name=builder.move(op, *names, dtype=joined.dtype))


def _conv_transpose(builder: IntegerBuilder, op: ops.ConvTranspose, result: Value, x: Stored) -> Stored:
    """As a plain convolution for each of the four phases, and a pixel shuffle."""
    is_dense = op.groups == 1
    y = _write_operation(builder, rewrites.as_phases(op, phases_first=is_dense), result, x)
    channels, height, width = result.shape
    # The shuffle is made channels-last, which ONNX Runtime's kernels use: it then cancels the outer transpositions.
    phases, order = ((2, 2 * channels), (0, 1, 3, 2, 4)) if is_dense else ((channels, 2, 2), (0, 1, 4, 2, 5, 3))
    cells = builder.reshape(builder.transpose(y.name, 0, 2, 3, 1), (-1, height // 2, width // 2, *phases))
    pixels = builder.reshape(builder.transpose(cells, *order), (-1, height, width, channels))
    return replace(y, name=builder.transpose(pixels, 0, 3, 1, 2))


# For each operation, its forms in order of preference. The last one always applies.
_FORMS: dict[type[ops.Op], tuple[Form, ...]] = {
    ops.Conv: (shift_forms.conv, general_forms.weighted),
    ops.ConvTranspose: (_conv_transpose,),
    ops.Linear: (shift_forms.linear, general_forms.weighted),
    ops.Rescale: (shift_forms.left_shift, general_forms.rescale),
    ops.Elementwise: (shift_forms.elementwise, general_forms.elementwise),
    ops.Clamp: (shift_forms.clamp, general_forms.clamp),
    ops.Table: (general_forms.table,),
    ops.Thresholds: (general_forms.thresholds,),
    ops.Quantize: (general_forms.quantize,),
    ops.Constant: (general_forms.constant,),
    ops.Pool: (shift_forms.pool, general_forms.pool),
    ops.Reduce: (kernel_forms.matrix_product, general_forms.reduce),
    ops.Bilinear: (general_forms.bilinear,),
    ops.Softmax: (general_forms.softmax,),
    ops.FloatSum: (float_forms.sum_in_float64, float_forms.sum_by_table),
    ops.FloatAverage: (float_forms.float_average,),
    ops.FloatSoftmax: (float_forms.float_softmax,),
    ops.Dequantize: (float_forms.dequantize,),
    ops.Reshape: (_move,),
    ops.Transpose: (_move,),
    ops.Take: (_move,),
    ops.Pad: (_move,),
    ops.Concat: (_concat,),
}
# These come first in a graph that they suit.
_KERNEL_FORMS: dict[type[ops.Op], tuple[Form, ...]] = {
    ops.Conv: (kernel_forms.conv, kernel_forms.sums_then_rescale),
    ops.Linear: (kernel_forms.sums_then_rescale,),
    ops.Rescale: (kernel_forms.rescale,),
    ops.Elementwise: (kernel_forms.product,),
    ops.Clamp: (kernel_forms.clamp,),
    ops.Table: (lookup_forms.table, lookup_forms.table_of_sums, lookup_forms.table_of_two),
    ops.Quantize: (kernel_forms.quantize,),
    ops.Pool: (kernel_forms.max_pool,),
    ops.Reduce: (kernel_forms.matrix_product, kernel_forms.reduce),
    ops.Take: (lookup_forms.take,),
    ops.FloatSum: (kernel_forms.plain_sum,),
    ops.Dequantize: (kernel_forms.dequantize,),
}


def _write_operation(builder: IntegerBuilder, op: ops.Op, result: Value, *operands: Stored) -> Stored:
    preferred = _KERNEL_FORMS.get(type(op), ()) if builder.float_kernels else ()
    attempts = (form(builder, op, result, *operands) for form in (*preferred, *_FORMS[type(op)]))
    return next(stored for stored in attempts if stored is not None)


def _read_input(builder: IntegerBuilder, name: str, value: Value) -> Stored:
    """Plain int8 is held offset from the start, for the shift forms. An input with a scale keeps its own type."""
    if value.dtype == "int8" and value.scale is None:
        return builder.store_offset(builder.cast(name, np.int16), np.int16, value)
    return Stored(name, value, value.dtype)


def _write_output(builder: IntegerBuilder, x: Stored, output: Output, name: str) -> onnx.ValueInfoProto:
    builder.scope = name
    first_node = builder.node_count
    dtype = output.dtype_in_file(x.value)
    y = builder.convert(x, dtype)
    if output.exponent:
        y = builder.node("Mul", y, builder.constant(2.0**output.exponent, dtype))
    return declare(builder.keep_as(y, name, first_node), dtype, x.value.shape)


def build(
    graph: Graph,
    device: str = "",
    mode: str = "integer",
    *,
    saturating: Saturating = "any",
    float_sums: bool = False,
    float_kernels: bool = True,
) -> onnx.ModelProto:
    """`device` and `mode` only label the file.

    `saturating` says which pairs of products must be assumed to overflow; a file that is kept must assume any.
    With `float_sums`, the general form takes its sums in float32 where that holds them in any order, which is faster.
    Without `float_kernels`, no form counts on how ONNX Runtime's 8-bit kernels round in float32.
    """
    graph.require_supported(f"mode '{mode}'", _FORMS)
    builder = IntegerBuilder(saturating, float_sums, float_kernels and kernel_forms.suit(graph))
    stored: dict[str, Stored] = {}
    inputs = []
    for index, (tensor, value) in enumerate(graph.inputs.items()):
        builder.scope = name = f"input{index}"
        inputs.append(declare(name, value.dtype, value.shape))
        stored[tensor] = _read_input(builder, name, value)

    layers = {}
    for node in graph.nodes:
        builder.scope = node.name
        first_node = builder.node_count
        operands = tuple(stored[tensor] for tensor in node.inputs)
        with place(node.layer or node.name):
            y = _write_operation(builder, node.op, node.value, *operands)
        if node.ends_layer:
            y = replace(y, name=builder.keep_as(y.name, onnx_metadata.tensor_name(node.name), first_node))
            layers[node.name] = onnx_metadata.StoredLayer(y.name, y.offset)
        stored[node.name] = replace(y, op=node.op, operands=operands)

    outputs = [
        _write_output(builder, stored[output.tensor], output, f"output{index}")
        for index, output in enumerate(graph.outputs)
    ]
    model = builder.finish(inputs, outputs)
    onnx_metadata.stamp(model, device, mode, "exact", layers, typed_inputs=not has_plain_inputs(graph))
    return model
