"""A standard int8 network's operators, scales and cost."""

import math
from typing import Any

import numpy as np

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Layer


def _row(graph: Graph, layer: Layer) -> dict[str, Any]:
    result = layer.value
    inputs = list(dict.fromkeys(layer.inputs))
    weighted = [(node.op, graph.operand(node)) for node in layer.body if isinstance(node.op, ops.Weighted)]
    macs = sum(op.multiplications(x) for op, x in weighted)
    if layer.kind == "TRANSPOSE_CONV":  # of the real inputs, not of the zeros between them
        macs = weighted[0][0].weight.size * math.prod(graph.values[inputs[0]].shape[:-1]) if inputs else 0
    constant_bytes = sum(node.op.values.size for node in layer.body if isinstance(node.op, ops.Constant))
    weight_bytes = sum(op.weight.size + (0 if op.bias is None else 4 * op.bias.size) for op, _ in weighted)
    return {
        "name": layer.name,
        "operation": layer.kind.lower(),
        "inputs": inputs,
        "input_shapes": [graph.values[x].shape for x in inputs],
        "output_shape": result.shape,
        "type": result.dtype,
        "scale": result.scale,
        "zero_point": result.zero_point,
        "macs": macs,
        "weight_bytes": constant_bytes + weight_bytes,
    }


def _peak_bytes(graph: Graph, rows: list[dict[str, Any]]) -> int:
    last = {x: index for index, row in enumerate(rows) for x in (row["name"], *row["inputs"])}
    last |= {output.tensor: len(rows) for output in graph.outputs}
    first, changes = {row["name"]: index for index, row in enumerate(rows)}, np.zeros(len(rows) + 2, np.int64)
    for name, end in last.items():
        size = math.prod(graph.values[name].shape) * np.dtype(graph.values[name].dtype).itemsize
        changes[[first.get(name, 0), end + 1]] += size, -size
    return int(changes.cumsum().max())


def inspect_graph(graph: Graph, device: str) -> dict[str, Any]:
    """As JSON."""
    rows = [_row(graph, layer) for layer in graph.layers]
    totals = {key: sum(row[key] for row in rows) for key in ("macs", "weight_bytes")}
    inputs = [
        {"shape": x.shape, "type": x.dtype, "scale": x.scale, "zero_point": x.zero_point} for x in graph.inputs.values()
    ]
    return {
        **{"device": device, "fits": True, "inputs": inputs, "layers": rows},
        "totals": {"layers": len(rows), **totals, "peak_activation_bytes": _peak_bytes(graph, rows), "cycles": None},
        **{"limits": {}, "violations": [], "options": []},
        "notes": ["The peak is of the tensors that are alive at once. An arena needs more, for the kernels' own data."],
    }
