"""Faults to plant in a layer, and corners to reach in it: the two measures of a set of vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.files.values import HIGHEST, LOWEST, Batch, split
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node
from bittrue.graph.ops import Int64Array
from bittrue.simulator.golden.vectors import int8_faults

Flags = NDArray[np.bool_]  # for each vector
Key = tuple[str, str]  # a layer, and the name of a fault or a corner

UPPER, LOWER, TIE, NEGATIVE = "upper limit", "lower limit", "rounding tie", "negative average"


@dataclass
class Findings:
    """What each of some vectors shows. Faults and corners that value ranges rule out are not listed."""

    faults: dict[Key, Flags] = field(default_factory=dict)  # whether the layer's values expose it
    corners: dict[Key, Flags] = field(default_factory=dict)
    channels: dict[str, Flags] = field(default_factory=dict)  # (vectors, channels): whether any value is not zero

    def select(self, rows: list[int]) -> "Findings":
        return Findings(*({key: flags[rows] for key, flags in part.items()} for part in vars(self).values()))


def _anywhere(flags: NDArray[np.bool_]) -> Flags:
    return np.asarray(flags.reshape(len(flags), -1).any(1))


def possible_corners(graph: Graph, node: Node) -> list[str]:
    op, operands = node.op, [graph.values[name] for name in node.inputs]
    if isinstance(op, ops.Pool):
        return [NEGATIVE] if op.kind == "avg" and op.area > 1 and node.value.low < 0 else []
    if isinstance(op, ops.Eltwise):
        low, high = op.unsaturated(*operands)
        return [corner for corner, holds in ((UPPER, high > HIGHEST), (LOWER, low < LOWEST)) if holds]
    if not isinstance(op, ops.Weighted) or (step := op.requantize) is None:
        return []
    low, high = map(step.unsaturated, op.accumulator_range(*operands))
    bottom, top = step.limits
    conditions = {
        UPPER: (max(high, -low) if step.activation == "abs" else high) > top,
        LOWER: step.activation is None and low < bottom,
        TIE: step.dropped_bits > 0 and node.value.low < node.value.high,
    }
    return [corner for corner, holds in conditions.items() if holds]


def _scale_half_even(sums: Int64Array, step: ops.Requantize) -> Int64Array:
    rounded = interpreter.scale(sums, step.shift)
    return rounded - ((sums % (2 * step.half) == step.half) & (rounded % 2 == 1))


Mutant = tuple[str, str | None, Int64Array]  # a fault, the corner that exposes it, and the node's values with it


def _weighted_mutants(op: ops.Weighted, node: Node, corners: list[str], x: Int64Array) -> Iterator[Mutant]:
    sums, step, varies = interpreter.accumulate(op, x), op.requantize, node.value.low < node.value.high
    if step is None:
        if op.bias is not None:
            yield "all biases off by one", None, sums + ops.BIAS_UNIT
        return

    def finish(rounded: Int64Array) -> Int64Array:
        return interpreter.activate(rounded, step)

    rounded = interpreter.scale(sums, step.shift)
    if varies:
        yield "the shift off by one", None, finish(interpreter.scale(sums, step.shift + 1))
    if varies and op.bias is not None:
        yield "all biases off by one", None, finish(interpreter.scale(sums + ops.BIAS_UNIT, step.shift))
    if TIE in corners:
        yield "half-even rounding", TIE, finish(_scale_half_even(sums, step))
    if UPPER in corners:
        level = np.abs(rounded) if step.activation == "abs" else rounded
        yield "no upper saturation", UPPER, np.maximum(level, step.limits[0])
    if LOWER in corners:
        yield "no lower saturation", LOWER, np.minimum(rounded, step.limits[1])
    if TIE in corners and step.activation == "abs":
        yield "Abs before rounding", None, finish(interpreter.scale(np.abs(sums), step.shift))


def _eltwise_mutants(op: ops.Eltwise, node: Node, corners: list[str], *operands: Int64Array) -> Iterator[Mutant]:
    total = interpreter.combine(op, *operands)
    if UPPER in corners:
        yield "no upper saturation", UPPER, np.maximum(total, LOWEST)
    if LOWER in corners:
        yield "no lower saturation", LOWER, np.minimum(total, HIGHEST)


def _pool_mutants(op: ops.Pool, node: Node, corners: list[str], x: Int64Array) -> Iterator[Mutant]:
    if NEGATIVE in corners or (op.rounding and op.area > 1):
        yield "floored averages", NEGATIVE if corners else None, interpreter.window_sums(op, x) // op.area


_MUTANTS: dict[type, Callable[..., Iterator[Mutant]]] = {
    ops.Weighted: _weighted_mutants,
    ops.Eltwise: _eltwise_mutants,
    ops.Pool: _pool_mutants,
}


def _examine_piece(graph: Graph, batch: Batch) -> Findings:
    tensors, found = interpreter.run(graph, batch), Findings()
    for node in graph.nodes:
        mutate = next((mutate for kind, mutate in _MUTANTS.items() if isinstance(node.op, kind)), None)
        if node.layer is None or mutate is None:
            continue
        operands, recorded = (tensors[name] for name in node.inputs), tensors[node.layer]
        for fault, corner, values in mutate(node.op, node, possible_corners(graph, node), *operands):
            if corner:
                found.corners[node.layer, corner] = _anywhere(values != tensors[node.name])
            # Pooling ahead of a convolution shows only in the layer's result.
            result = values if node.ends_layer else interpreter.evaluate(graph.by_name[node.layer].op, values)
            found.faults[node.layer, fault] = _anywhere(result != recorded)
        if node.ends_layer:
            found.channels[node.name] = (recorded != 0).reshape(len(recorded), node.value.shape[0], -1).any(2)
    return found


def _examine_standard(graph: Graph, batch: Batch) -> Findings:
    tensors, found = interpreter.run(graph, batch), Findings()
    for node in graph.nodes:
        for fault, values in int8_faults.mutants(graph, node, *(tensors[name] for name in node.inputs)):
            found.faults[node.layer or node.name, fault] = _anywhere(values != tensors[node.name])
        if node.ends_layer:
            is_active = tensors[node.name] != node.value.zero_point
            found.channels[node.name] = is_active.reshape(len(is_active), -1, node.value.shape[-1]).any(1)
    return found


def join(several: list[Findings]) -> Findings:
    parts = zip(*(vars(findings).values() for findings in several))
    return Findings(*({key: np.concatenate([x[key] for x in part]) for key in part[0]} for part in parts))


def examine(graph: Graph, batch: Batch) -> Findings:
    rows = max(1, 2**20 // sum(int(np.prod(value.shape)) for value in graph.values.values()))
    examined = _examine_standard if graph.target.is_standard else _examine_piece
    return join([examined(graph, piece) for piece in split(batch, rows)])


def summarize(chosen: Findings, random: Findings) -> dict[str, Any]:
    """Coverage and mutation results as JSON, beside those of as many random vectors."""

    def counts(part: dict[Key, Flags], kind: str) -> list[bool]:
        return [bool(flags.any()) for (_, name), flags in part.items() if name == kind]

    def row(part: str, kind: str) -> dict[str, int]:
        ours, theirs = (counts(getattr(findings, part), kind) for findings in (chosen, random))
        return {"possible": len(ours), "chosen": sum(ours), "random": sum(theirs)}

    active = [sum(int(flags.any(0).sum()) for flags in x.channels.values()) for x in (chosen, random)]
    channels = {"possible": sum(x.shape[1] for x in chosen.channels.values()), "chosen": active[0], "random": active[1]}
    return {
        "corners": {"active channel": channels, **{kind: row("corners", kind) for _, kind in chosen.corners}},
        "faults": {kind: row("faults", kind) for _, kind in chosen.faults},
        "missed": [
            {"layer": layer, "fault": kind} for (layer, kind), flags in chosen.faults.items() if not flags.any()
        ],
    }
