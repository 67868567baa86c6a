"""Rewrites of the float graph for int16 activations, where tflite-micro's kernel is missing or would overflow.

A form adds nodes that have int16 kernels and compute the same. An operator that has neither a kernel nor a form is
computed in int8: see `lowering/through_int8.py`.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Node
from bittrue.conversion.tflite_micro.nodes import Builtin, Clamp
from bittrue.files import UnsupportedError
from bittrue.graph.ops import resized

_MOST_AVERAGED = 2**16 - 1  # more int16 values can overflow the kernel's int32 sum


def _insert_before(graph: FloatGraph, node: Node, *new_nodes: Node) -> None:
    index = graph.nodes.index(node)
    graph.nodes[index:index] = new_nodes


def _hard_swish(graph: FloatGraph, node: Builtin) -> None:
    (operand,) = node.inputs
    name = f"{node.name}_gate"
    gain = torch.full(node.shape, 1 / 6)
    offset = torch.full(node.shape, 0.5)
    line = Affine(name=name, origin=node.origin, inputs=[operand], shape=node.shape, gain=gain, offset=offset)
    gate = Clamp(name=name, origin=node.origin, inputs=[line], shape=node.shape, low=0, high=1)
    _insert_before(graph, node, line, gate)
    node.kind = "MUL"
    node.inputs = [operand, gate]
    graph.note(node.origin, "it is its operand times a hard sigmoid, since HARD_SWISH has no kernel for int16")


def _mean(graph: FloatGraph, node: Builtin) -> None:
    """A mean of too many values is taken along one axis at a time."""
    (operand,) = node.inputs
    axes = node.options["axes"]
    sizes = [operand.shape[axis] for axis in axes]
    if math.prod(sizes) <= _MOST_AVERAGED:
        return
    if max(sizes) > _MOST_AVERAGED:
        raise UnsupportedError(
            f"{node.origin}: averages {max(sizes):,} values along one axis, and a sum of more than {_MOST_AVERAGED:,} "
            "int16 values can overflow. Reshape that axis into two, and average over both."
        )
    for axis in axes[:-1]:
        operand = replace(node, inputs=[operand], shape=resized(operand.shape, axis, 1), options={"axes": (axis,)})
        _insert_before(graph, node, operand)
    node.inputs = [operand]
    node.options = {"axes": axes[-1:]}
    graph.note(node.origin, "it is taken along one axis at a time, so that no sum of int16 values overflows")


_FORMS: dict[str, Callable[[FloatGraph, Builtin], None]] = {"HARD_SWISH": _hard_swish, "MEAN": _mean}


def rewrite_for_int16(graph: FloatGraph) -> None:
    for node in list(graph.nodes):
        if isinstance(node, Builtin) and node.kind in _FORMS:
            _FORMS[node.kind](graph, node)
