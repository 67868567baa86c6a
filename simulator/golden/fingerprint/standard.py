"""The fingerprint of a standard int8 network. Golden sets store it, so a field's meaning is fixed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bittrue.files.values import Array
from bittrue.graph import serialize
from bittrue.graph.graph import Graph, Node
from bittrue.graph.model import Model
from bittrue.simulator.golden.fingerprint.changes import Fingerprint


def _hashed(array: Array) -> dict[str, Any]:
    return {"shape": array.shape, "sum": hashlib.sha256(array.astype("<f8").tobytes()).hexdigest()}


def _layer(graph: Graph, nodes: list[Node]) -> dict[str, Any]:
    operations = serialize.to_json(replace(graph, nodes=tuple(nodes)), _hashed)["operations"]
    own, result = {node.name for node in nodes}, nodes[-1].value
    return {
        "parameters": hashlib.sha256(json.dumps(operations, sort_keys=True).encode()).hexdigest(),
        "operands": [x for node in nodes for x in node.inputs if x not in own],
        **{"type": result.dtype, "scale": result.scale, "zero_point": result.zero_point},
    }


def fingerprint(model: Model) -> Fingerprint:
    return {nodes[-1].name: _layer(model.graph, nodes) for nodes in model.graph.calls}


def returns(model: Model, results: Sequence[Any]) -> list[dict[str, str]]:
    return [{"name": f"[{index}]", "value": output.tensor} for index, output in enumerate(model.graph.outputs)]


def tail(model: Model) -> list[str]:
    return []
