"""Each layer's parameters as the chip sees them, and what lies between and after the layers, so that a change fails
even where no vector shows it.

Golden sets store these, so a field's meaning is fixed for a format version.
"""

from collections.abc import Sequence
from typing import Any

from bittrue.files import sizes_text
from bittrue.graph import ops
from bittrue.layers.capture import movement
from bittrue.layers.capture.captured import Captured
from bittrue.simulator.golden.fingerprint.arrangement import digest
from bittrue.simulator.golden.fingerprint.changes import Fingerprint
from bittrue.simulator.golden.fingerprint.dataflow import FromGraph, FromTrace


def _describe(op: ops.Op) -> dict[str, Any]:
    if isinstance(op, ops.Pool):
        kind = op.kind if op.kind == "max" or op.area == 1 else f"{'rounded' if op.rounding else 'truncated'} average"
        return {"pooling": "{} {}, stride {}, dilation {}".format(kind, *map(sizes_text, op.sizes))}
    if isinstance(op, ops.Eltwise):
        return {"operation": op.kind}
    assert isinstance(op, ops.Weighted)
    operation = f"linear {sizes_text(op.weight.shape)}"
    if isinstance(op, ops.ConvTranspose):
        operation = f"transposed convolution {sizes_text(op.weight.shape)}, padding {sizes_text(op.padding)}"
    elif isinstance(op, ops.Conv):
        padding = sizes_text(before for before, _ in op.padding)
        operation = f"convolution {sizes_text(op.weight.shape)}, padding {padding}"
        operation += f", stride {sizes_text(op.stride)}, dilation {sizes_text(op.dilation)}"
    return {
        "operation": operation,
        "weight": digest(op.weight, "i1"),
        "bias": digest(op.offsets, "<i4"),  # none is the same as zeros
        "weight_bits": op.weight_bits,
        "shift": op.requantize and op.requantize.shift,  # a wide layer has none
        "activation": op.requantize and op.requantize.activation,
        "output_bits": op.requantize.bits if op.requantize else 32,
    }


def _parameters(captured: Captured) -> Fingerprint:
    layers: Fingerprint = {}
    for step in captured.trace.layer_steps:
        layers[step.name] = {"final_scale": int(step.target.exponent)}
        for op in step.target.operations().values():
            layers[step.name] |= _describe(op)
    return layers


def fingerprint(captured: Captured) -> Fingerprint:
    layers = _parameters(captured)
    operands = (FromGraph(captured.graph) if captured.has_graph else FromTrace(captured.trace)).operands()
    for name, layer in layers.items():
        fixed = int(layer.get("operation") == "sub")  # of an element-wise layer, the others may come in any order
        layer["operands"] = [*operands[name][:fixed], *sorted(operands[name][fixed:])]
    return layers


def fingerprint_of_format_1(captured: Captured) -> Fingerprint:
    """It names the layers that feed each layer, but neither their order nor the glue."""
    layers = _parameters(captured)
    for step in captured.trace.layer_steps:
        feeders = captured.trace.upstream(step.inputs, through_layers=False)
        layers[step.name]["inputs"] = sorted(x.name for x in feeders if x.layer)
    return layers


def returns(captured: Captured, results: Sequence[Any]) -> list[dict[str, str]]:
    """Each output's name, and how it is made from the layers. `results` are the outputs of a run."""
    if captured.tail and captured.tail.file:  # whose nodes have no names but those of ONNX
        value = f"onnx({', '.join(FromGraph(captured.graph).outputs())}, #{captured.tail.checksum[:16]})"
        return [{"name": f"[{index}]", "value": value} for index in range(len(results))]
    if captured.has_graph and not captured.tail:
        values = FromGraph(captured.graph).outputs()
    else:
        values = FromTrace(captured.trace).outputs(results)
    return [{"name": name, "value": value} for name, value in zip(captured.trace.output_names, values, strict=True)]


def tail(captured: Captured) -> list[str]:
    """The names of the host's calls, but for those that only reshape. Format 1 knows no more of the tail."""
    calls = captured.tail.calls if captured.tail else ()
    return [name.strip("_") for name in calls if name not in movement.RESHAPES | movement.COPIES]
