"""Whether a graph keeps to shifts, which is all that the ai8x layers and LiteRT's own kernels compute exactly.

Such a graph works on plain signed integers: it has no zero points, no multipliers, no tables and no broadcasting.
"""

from bittrue.files import UnsupportedError
from bittrue.graph import ops
from bittrue.graph.graph import Graph

_WITH_ONE_FORM = (ops.Reshape, ops.Transpose, ops.Take, ops.Concat, ops.Clamp)


def _lacking(op: ops.Op) -> str | None:
    """What the operation needs beyond shifts, if anything."""
    match op:
        case ops.Weighted():
            return None if op.only_shifts else "the rounding of its multiplier, and zero points"
        case ops.Rescale():
            return None if op.is_left_shift else "the rounding of its multiplier"
        case ops.Elementwise():
            is_plain = op.kind in ("add", "sub", "xor", "or") and op == ops.Elementwise.saturating(op.kind)
            return None if is_plain else f"this form of element-wise {op.kind}"
        case ops.Pool():
            return "pooling with padding" if op.padding else None
        case ops.Pad():
            return "padding with another value than 0" if op.value else None
    return None if isinstance(op, _WITH_ONE_FORM) else f"the operation {type(op).__name__}"


def has_plain_inputs(graph: Graph) -> bool:
    """Whether every input is int8, with no scale."""
    return all(value.dtype == "int8" and value.scale is None for value in graph.inputs.values())


def only_shifts(graph: Graph) -> bool:
    return has_plain_inputs(graph) and not any(_lacking(node.op) for node in graph.nodes)


def require_shift_arithmetic(graph: Graph, back_end: str, remedy: str = "") -> None:
    for node in graph.nodes:
        lacking = _lacking(node.op)
        if lacking:
            raise UnsupportedError(f"{node.layer or node.name}: {back_end} lacks {lacking}.", remedy)
    if not has_plain_inputs(graph):
        raise UnsupportedError(f"{back_end} lacks inputs with a scale, or of another type than int8.", remedy)
