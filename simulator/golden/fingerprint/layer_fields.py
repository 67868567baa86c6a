"""What a golden set records of one layer, so that a change fails even where no vector shows it.

The keys and their texts are part of the golden format. They are spelt out here, and do not follow any class's names.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from bittrue.files import sizes_text
from bittrue.files.values import Array
from bittrue.graph import ops, serialize
from bittrue.graph.definition import Activation, Definition, Parameter, Variable
from bittrue.graph.graph import Layer
from bittrue.simulator.golden.fingerprint.arrangement import digest

Fields = dict[str, Any]


def _of_pooling(op: ops.Pool) -> Fields:
    kind: str = op.kind
    if op.kind == "avg" and op.area > 1:
        kind = "rounded average" if op.rounding else "truncated average"
    window, stride, dilation = map(sizes_text, op.sizes)
    return {"pooling": f"{kind} {window}, stride {stride}, dilation {dilation}"}


def _geometry(op: ops.Weighted) -> str:
    shape = sizes_text(op.weight.shape)
    if isinstance(op, ops.ConvTranspose):
        return f"transposed convolution {shape}, padding {sizes_text(op.padding)}"
    if isinstance(op, ops.Conv):
        padding = sizes_text(before for before, _ in op.padding)
        steps = f"stride {sizes_text(op.stride)}, dilation {sizes_text(op.dilation)}"
        return f"convolution {shape}, padding {padding}, {steps}"
    return f"linear {shape}"


def _of_weighted(op: ops.Weighted) -> Fields:
    shift = op.rescale  # which a wide layer lacks
    return {
        "operation": _geometry(op),
        "weight": digest(op.weight, "i1"),
        "bias": digest(op.offsets, "<i4"),  # no bias is the same as zeros
        "weight_bits": op.weight_bits,
        "shift": shift.total_shift if shift else None,
        "activation": shift.activation if shift else None,
        "output_bits": shift.bits if shift else 32,
    }


def of_operations(operations: Iterable[ops.Op], exponent: int) -> Fields:
    """For a layer that has no definition but its operations: a chip layer. One that only copies has a reshape."""
    fields: Fields = {"final_scale": exponent}
    for op in operations:
        if isinstance(op, ops.Pool):
            fields |= _of_pooling(op)
        elif isinstance(op, ops.Elementwise):
            fields["operation"] = op.kind
        elif isinstance(op, ops.Weighted):
            fields |= _of_weighted(op)
    return fields


def _array_digest(array: Array) -> dict[str, Any]:
    return {"shape": array.shape, "sum": digest(array, "<f8")}


def _json_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _of_parameter(parameter: Parameter) -> Any:
    axis = parameter.quantized_axis if len(parameter.scales) > 1 else None
    arrays = (parameter.values, parameter.scales, parameter.zero_points)
    return [parameter.values.dtype.name, axis, *(_array_digest(np.asarray(array)) for array in arrays)]


def _of_result(layer: Layer) -> Fields:
    return {"type": layer.value.dtype, "scale": layer.value.scale, "zero_point": layer.value.zero_point}


def of_definition(layer: Layer, definition: Definition) -> Fields:
    """For an operator of a file. Options that are zero are left out, as those of a later schema would be."""
    operands = definition.operands
    options = {key: value for key, value in definition.options.items() if value}
    constants = {position: _of_parameter(x) for position, x in enumerate(operands) if isinstance(x, Parameter)}
    computed = [operand for operand in operands if isinstance(operand, Activation)]
    for position, operand in enumerate(operands):
        if isinstance(operand, Variable):
            constants[position] = _of_parameter(operand.initial)
            computed += [operand.assigned] if operand.assigned else []
    return {
        "kind": definition.kind,
        "options": json.dumps(options, sort_keys=True),
        "parameters": definition.digest or _json_digest(constants),
        "operands": [f"<{operand.tensor}>" for operand in computed],
        "shape": sizes_text(layer.value.shape),
        **_of_result(layer),
    }


def of_body(layer: Layer) -> Fields:
    """For an operator of which a graph of format 1 has kept only the body.

    A later release may write the body differently. So this is only ever compared with what the same release makes of
    another graph, and never with what a set has stored.
    """
    body = [serialize.encode(node.op, _array_digest) for node in layer.body]
    return {"parameters": _json_digest(body), "operands": [f"<{name}>" for name in layer.inputs], **_of_result(layer)}
