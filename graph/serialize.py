"""A graph as JSON values. Exported files hold this, so a field's name and meaning are fixed once it is released."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import int8_ops, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Output, Target

_WEIGHTED = ("weight", "bias", "weight_bits", "requantize")
# The format itself: each stored name, with the class that it stands for and the fields that are stored.
_STORED: dict[str, tuple[type, tuple[str, ...]]] = {
    "Value": (ops.Value, ("shape", "low", "high", "scale", "zero_point", "dtype")),
    "Requantize": (ops.Requantize, ("shift", "activation", "bits")),
    "Linear": (ops.Linear, _WEIGHTED),
    "Conv": (ops.Conv, (*_WEIGHTED, "groups", "stride", "padding", "dilation")),
    "ConvTranspose": (ops.ConvTranspose, (*_WEIGHTED, "groups", "padding")),
    "Pool": (ops.Pool, ("kind", "window", "stride", "dilation", "rounding")),
    "Eltwise": (ops.Eltwise, ("kind",)),
    "Reshape": (ops.Reshape, ("shape",)),
    "Transpose": (ops.Transpose, ("order",)),
    "Take": (ops.Take, ("axis", "indices")),
    "Concat": (ops.Concat, ("axis",)),
    "Pad": (ops.Pad, ("widths",)),
    "Clip": (ops.Clip, ("low", "high")),
    "ShiftLeft": (ops.ShiftLeft, ("bits",)),
    "Multiplier": (int8_ops.Multiplier, ("fraction", "shift")),
    "Constant": (int8_ops.Constant, ("result", "values")),
    "Retype": (int8_ops.Retype, ("result",)),
    "Quantize": (int8_ops.Quantize, ("result",)),
    "Table": (int8_ops.Table, ("result", "function", "values", "first", "slope")),
    "ScaledSums": (int8_ops.ScaledSums, ("result", "sums", "input_zero", "weight_scales", "multiplier")),
    "Binary": (int8_ops.Binary, ("result", "kind", "zeros", "multipliers")),
    "PaddedPool": (int8_ops.PaddedPool, ("result", "pool", "padding")),
    "Mean": (int8_ops.Mean, ("result", "axes", "input_zero", "multiplier")),
    "Bilinear": (int8_ops.Bilinear, ("result", "rows", "columns")),
    "Softmax": (int8_ops.Softmax, ("result", "beta", "exponents", "exponentials", "inverse")),
    "Fill": (int8_ops.Fill, ("widths", "value")),
}
_STORED_NAMES = {kind: name for name, (kind, _) in _STORED.items()}


def to_json(graph: Graph, store: Callable[[Array], dict[str, Any]]) -> dict[str, Any]:
    """`store` says where an array is kept."""

    def plain(value: Any) -> Any:
        if name := _STORED_NAMES.get(type(value)):
            fields = {field: plain(getattr(value, field)) for field in _STORED[name][1]}
            if fields.get("dtype", "") is None:
                del fields["dtype"]
            return {"class": name, **fields}
        if isinstance(value, tuple):
            return [plain(x) for x in value]
        return store(value) if isinstance(value, np.ndarray) else value

    shared = {node.op: None for node in graph.nodes}  # a layer that is called twice has its weights once
    numbers = {op: number for number, op in enumerate(shared)}
    return {
        "inputs": [plain(value) for value in graph.inputs.values()],
        "operations": [plain(op) for op in shared],
        "nodes": [[numbers[x.op], x.inputs, x.name, x.layer, x.exponent] for x in graph.nodes],
        "outputs": [[x.tensor, x.exponent] for x in graph.outputs],
    }


def are_equal(first: Graph, second: Graph) -> bool:
    """Whether they have the same operations and parameters, whatever their targets are called."""

    def store(array: Array) -> dict[str, Any]:
        return {"shape": array.shape, "bytes": array.tobytes()}

    return to_json(first, store) == to_json(second, store)


def from_json(content: dict[str, Any], target: Target, fetch: Callable[[dict[str, Any]], Array]) -> Graph:
    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(restored, value)) if isinstance(value, list) else value
        if "class" not in value:
            return fetch(value)
        return _STORED[value["class"]][0](**{key: restored(x) for key, x in value.items() if key != "class"})

    builder, shared = GraphBuilder(target, restored(content["inputs"])), restored(content["operations"])
    for number, *fields in content["nodes"]:
        builder.add(shared[number], *fields)
    return builder.finish(Output(*fields) for fields in content["outputs"])
