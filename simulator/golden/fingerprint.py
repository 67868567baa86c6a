"""Each layer's parameters as the chip sees them, so that a change fails even where no vector shows it.

Golden sets store these, so a field's meaning is fixed for a format version.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from bittrue.graph import ops
from bittrue.layers import movement
from bittrue.layers.capture import Captured
from bittrue.layers.tracing import Step

Fingerprint = dict[str, dict[str, Any]]  # by layer, then by parameter
_HASHED = ("weight", "bias")


def _digest(values: np.ndarray, dtype: str) -> str:
    return hashlib.sha256(values.astype(dtype).tobytes()).hexdigest()


def _sizes(sizes: Any) -> str:
    return "x".join(map(str, sizes))


def _describe(op: ops.Op) -> dict[str, Any]:
    if isinstance(op, ops.Pool):
        kind = op.kind if op.kind == "max" or op.area == 1 else f"{'rounded' if op.rounding else 'truncated'} average"
        return {"pooling": f"{kind} {_sizes(op.window)}, stride {_sizes(op.stride)}, dilation {_sizes(op.dilation)}"}
    if isinstance(op, ops.Eltwise):
        return {"operation": op.kind}
    assert isinstance(op, ops.Weighted)
    operation = f"linear {_sizes(op.weight.shape)}"
    if isinstance(op, ops.ConvTranspose):
        operation = f"transposed convolution {_sizes(op.weight.shape)}, padding {_sizes(op.padding)}"
    elif isinstance(op, ops.Conv):
        padding = _sizes(before for before, _ in op.padding)
        operation = f"convolution {_sizes(op.weight.shape)}, padding {padding}"
        operation += f", stride {_sizes(op.stride)}, dilation {_sizes(op.dilation)}"
    return {
        "operation": operation,
        "weight": _digest(op.weight, "i1"),
        "bias": _digest(op.offsets, "<i4"),  # none is the same as zeros
        "weight_bits": op.weight_bits,
        "shift": op.requantize and op.requantize.shift,  # a wide layer has none
        "activation": op.requantize and op.requantize.activation,
        "output_bits": op.requantize.bits if op.requantize else 32,
    }


def _feeders(captured: Captured, step: Step) -> list[str]:
    return sorted(x.name for x in captured.trace.upstream(step.inputs, through_layers=False) if x.layer)


def fingerprint(captured: Captured) -> Fingerprint:
    layers: Fingerprint = {}
    for step in captured.trace.layer_steps:
        layers[step.name] = {"inputs": _feeders(captured, step), "final_scale": int(step.target.exponent)}
        for op in step.target.operations().values():
            layers[step.name] |= _describe(op)
    return layers


def tail(captured: Captured) -> list[str]:
    """The host's calls after the last layers, but for those that only reshape, which have many spellings."""
    return [x.name.strip("_") for x in captured.lowered.tail if x.name not in movement.RESHAPES | movement.COPIES]


def changes(recorded: Fingerprint, current: Fingerprint) -> Iterator[tuple[str, str, str]]:
    """For each difference: the layer, the parameter, and a sentence."""
    for layer, now in current.items():
        before = recorded.get(layer)
        if before is None:
            yield layer, "layer", f"{layer}: the layer is new"
            continue
        for key in dict.fromkeys([*now, *before]):
            if before.get(key) != now.get(key):
                detail = "" if key in _HASHED else f" from {before.get(key)} to {now.get(key)}"
                yield layer, key, f"{layer}: {key} changed{detail}"
    yield from ((layer, "layer", f"{layer}: the layer is gone") for layer in recorded if layer not in current)
