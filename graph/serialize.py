"""A graph as JSON values. Exported files hold this, so a field's name and meaning are fixed once it is released."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from bittrue.files.values import Array
from bittrue.graph import int8_ops, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Graph, Output, Target

_CLASSES = {
    name: kind
    for name, kind in (vars(ops) | vars(int8_ops)).items()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


def to_json(graph: Graph, store: Callable[[Array], dict[str, Any]]) -> dict[str, Any]:
    """`store` says where an array is kept."""

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {
                "class": type(value).__name__,
                **{key: plain(x) for key, x in vars(value).items() if (key, x is None) != ("dtype", True)},
            }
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


def from_json(content: dict[str, Any], target: Target, fetch: Callable[[dict[str, Any]], Array]) -> Graph:
    def restored(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(restored, value)) if isinstance(value, list) else value
        if "class" not in value:
            return fetch(value)
        return _CLASSES[value["class"]](**{key: restored(x) for key, x in value.items() if key != "class"})

    builder, shared = GraphBuilder(target, restored(content["inputs"])), restored(content["operations"])
    for number, *fields in content["nodes"]:
        builder.add(shared[number], *fields)
    return builder.finish(Output(*fields) for fields in content["outputs"])
