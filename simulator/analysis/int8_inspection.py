"""A standard int8 network's operators, scales and cost."""

import math
import re
from typing import Any

import numpy as np

from bittrue.graph import int8_ops
from bittrue.graph.graph import Graph, Node


def _row(graph: Graph, nodes: list[Node]) -> dict[str, Any]:
    result, own = nodes[-1].value, {node.name for node in nodes}
    computed = (node for node in nodes if not isinstance(node.op, int8_ops.Constant))
    inputs = list(dict.fromkeys(x for node in computed for x in node.inputs if x not in own))
    sums = [(node.op.sums, graph.operand(node)) for node in nodes if isinstance(node.op, int8_ops.ScaledSums)]
    constants = sum(node.op.values.size for node in nodes if isinstance(node.op, int8_ops.Constant))
    operation, macs = re.sub(r"^\d+_|_\d+$", "", nodes[-1].name), sum(op.multiplications(x) for op, x in sums)
    if operation == "transpose_conv":  # of the real inputs, not of the zeros between them
        macs = sums[0][0].weight.size * math.prod(graph.values[inputs[0]].shape[:-1]) if inputs else 0
    return {
        "name": nodes[-1].name,
        "operation": operation,
        "inputs": inputs,
        "input_shapes": [graph.values[x].shape for x in inputs],
        "output_shape": result.shape,
        **{"type": result.dtype, "scale": result.scale, "zero_point": result.zero_point},
        "macs": macs,
        "weight_bytes": constants
        + sum(op.weight.size + 4 * (0 if op.bias is None else op.bias.size) for op, _ in sums),
    }


def _peak_bytes(graph: Graph, rows: list[dict[str, Any]]) -> int:
    last = {x: index for index, row in enumerate(rows) for x in (row["name"], *row["inputs"])}
    last |= {output.tensor: len(rows) for output in graph.outputs}
    first, changes = {row["name"]: index for index, row in enumerate(rows)}, np.zeros(len(rows) + 2, np.int64)
    for name, end in last.items():
        size = math.prod(graph.values[name].shape) * np.dtype(graph.values[name].dtype).itemsize
        changes[[first.get(name, 0), end + 1]] += size, -size
    return int(changes.cumsum().max())


def inspect_graph(graph: Graph) -> dict[str, Any]:
    """As JSON."""
    rows = [_row(graph, nodes) for nodes in graph.calls]
    totals = {key: sum(row[key] for row in rows) for key in ("macs", "weight_bytes")}
    inputs = [
        {"shape": x.shape, "type": x.dtype, "scale": x.scale, "zero_point": x.zero_point} for x in graph.inputs.values()
    ]
    return {
        **{"device": graph.target.name, "fits": True, "inputs": inputs, "layers": rows},
        "totals": {"layers": len(rows), **totals, "peak_activation_bytes": _peak_bytes(graph, rows), "cycles": None},
        **{"limits": {}, "violations": [], "options": []},
        "notes": ["The peak is of the tensors that are alive at once. An arena needs more, for the kernels' own data."],
    }
