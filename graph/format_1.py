"""Reading a graph that release d5b9320 stored in an exported file: the stored format 1.

That release had one set of operations for the MAX7800x and another for standard int8, stored under their class names.
Each becomes the node, or the few nodes, that today's importers make for the same layer.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from bittrue.graph import bodies, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.definition import Definition, Option
from bittrue.graph.graph import Graph, Output
from bittrue.graph.serialize import FetchArray, Json

Stored = dict[str, Any]  # an object of format 1: its "class", and its fields


def _restore(content: Json, fetch: FetchArray) -> Any:
    """Turn lists into tuples, and references to arrays into the arrays."""
    if isinstance(content, list):
        return tuple(_restore(element, fetch) for element in content)
    if not isinstance(content, dict):
        return content
    if "class" not in content:
        return fetch(content)
    return {key: _restore(entry, fetch) for key, entry in content.items()}


def _value(stored: Stored) -> ops.Value:
    fields = [stored[key] for key in ("shape", "low", "high", "scale", "zero_point")]
    return ops.Value(*fields, dtype=stored.get("dtype", ""))  # type: ignore[misc]


def _multiplier(stored: Stored) -> ops.Multiplier:
    fractions = tuple(np.ravel(stored["fraction"]).tolist())
    shifts = tuple(np.ravel(stored["shift"]).tolist())
    return ops.Multiplier(fractions, shifts, ops.Rounding.TWICE)


def _to_result(multiplier: Stored, result: Stored) -> ops.Rescale:
    """A standard int8 operation kept its zero point and its clamp in the value of its result."""
    return ops.Rescale(_multiplier(multiplier), output_zero=result["zero_point"], clamp=(result["low"], result["high"]))


def _weighted(stored: Stored, **changed: Any) -> ops.Weighted:
    kinds: dict[str, type[ops.Weighted]] = {"Conv": ops.Conv, "ConvTranspose": ops.ConvTranspose, "Linear": ops.Linear}
    kept = ("weight", "bias", "weight_bits", "groups", "stride", "padding", "dilation")
    fields = {key: stored[key] for key in kept if key in stored}
    shift = stored["requantize"]
    fields["rescale"] = shift and ops.Rescale.from_shift(shift["shift"], shift["activation"], shift["bits"])
    return kinds[stored["class"]](**(fields | changed))


def _scaled_sums(stored: Stored) -> ops.Weighted:
    rescale = _to_result(stored["multiplier"], stored["result"])
    return _weighted(
        stored["sums"], rescale=rescale, input_zero=stored["input_zero"], weight_scales=stored["weight_scales"]
    )


def _softmax(stored: Stored) -> ops.Softmax:
    inverse = stored["inverse"] and _multiplier(stored["inverse"])
    return ops.Softmax(stored["exponents"], stored["exponentials"], inverse)


def _quantize(stored: Stored) -> ops.Quantize:
    result = stored["result"]
    return ops.Quantize(result["scale"], result["zero_point"], result["dtype"])


_AS_ONE_NODE: dict[str, Callable[[Stored], ops.Op]] = {
    "Conv": _weighted,
    "ConvTranspose": _weighted,
    "Linear": _weighted,
    "Pool": lambda old: ops.Pool(old["kind"], old["window"], old["stride"], old["dilation"], old["rounding"]),
    "Eltwise": lambda old: ops.Elementwise.saturating(old["kind"]),
    "Reshape": lambda old: ops.Reshape(old["shape"]),
    "Transpose": lambda old: ops.Transpose(old["order"]),
    "Take": lambda old: ops.Take(old["axis"], old["indices"]),
    "Concat": lambda old: ops.Concat(old["axis"]),
    "Pad": lambda old: ops.Pad(old["widths"]),
    "Clip": lambda old: ops.Clamp(old["low"], old["high"]),
    "ShiftLeft": lambda old: ops.Rescale(left_shift=old["bits"]),
    "Fill": lambda old: ops.Pad(old["widths"], old["value"]),
    "Retype": lambda old: ops.Reshape(old["result"]["shape"]),
    "Constant": lambda old: ops.Constant(old["values"]),
    "Table": lambda old: ops.Table(old["values"].astype(old["result"]["dtype"]), old["first"]),
    "Bilinear": lambda old: ops.Bilinear(old["rows"], old["columns"]),
    "Quantize": _quantize,
    "ScaledSums": _scaled_sums,
    "Softmax": _softmax,
}


def _binary(body: bodies.Body, stored: Stored, *operands: str) -> str:
    kind = stored["kind"]
    zeros = stored["zeros"]
    if kind in ("max", "min"):
        return bodies.extremum(body, kind, operands)
    multipliers = [_multiplier(each) for each in stored["multipliers"][:-1]]
    output = _to_result(stored["multipliers"][-1], stored["result"])
    if kind == "mul":
        return bodies.scaled_product(body, operands, zeros, output)
    if kind == "prelu":
        return bodies.prelu(body, operands, zeros, multipliers[0], output)
    return bodies.scaled_sum(body, kind, operands, zeros, multipliers, output)


def _padded_pool(body: bodies.Body, stored: Stored, x: str) -> str:
    old = stored["pool"]
    result = stored["result"]
    is_average = old["kind"] == "avg"
    pool = ops.Pool(old["kind"], old["window"], old["stride"], old["dilation"], is_average, stored["padding"])
    return bodies.pooling(body, x, pool, (result["low"], result["high"]))


def _mean(body: bodies.Body, stored: Stored, x: str) -> str:
    output = _to_result(stored["multiplier"], stored["result"])
    return bodies.mean(body, x, stored["axes"], stored["input_zero"], output)


_AS_BODY: dict[str, Callable[..., str]] = {"Binary": _binary, "PaddedPool": _padded_pool, "Mean": _mean}


class _Body:
    """Adds nodes to one layer."""

    def __init__(self, builder: GraphBuilder, layer: str) -> None:
        self._builder = builder
        self._layer = layer

    def add(self, op: ops.Op, *inputs: str) -> str:
        return self._builder.add(op, inputs, f"{self._layer}/part{len(self._builder.nodes)}", self._layer)


def _definition(layer: str, options: dict[str, Option]) -> Definition:
    """All that is left of a TFLite operator: its kind, from a name such as `3_split_1`, and these options."""
    kind = re.sub(r"^\d+_|_\d+$", "", layer).upper()
    return Definition(kind, options)


def from_json(content: dict[str, Json], fetch: FetchArray) -> Graph:
    builder = GraphBuilder([_value(stored) for stored in _restore(content["inputs"], fetch)])
    operations = _restore(content["operations"], fetch)
    converted = {
        number: _AS_ONE_NODE[stored["class"]](stored)
        for number, stored in enumerate(operations)
        if stored["class"] not in _AS_BODY
    }
    renamed: dict[str, str] = {}  # the tensors that are now the end of a body
    options: dict[str, Option] = {}
    for number, stored_inputs, name, layer, exponent in content["nodes"]:
        stored = operations[number]
        inputs = [renamed.get(tensor, tensor) for tensor in stored_inputs]
        if number in converted:
            builder.add(converted[number], inputs, name, layer, exponent)
        else:
            renamed[name] = _AS_BODY[stored["class"]](_Body(builder, layer), stored, *inputs)
        if stored["class"] in ("Constant", "Retype"):
            builder.set_quantization(stored["result"]["scale"], stored["result"]["zero_point"])
        if stored["class"] == "Table":
            options["alpha"] = stored["slope"]
        elif stored["class"] == "Softmax":
            options["beta"] = stored["beta"]
        elif stored["class"] == "Retype":  # which ended every layer of a standard int8 network
            builder.definitions[layer] = _definition(layer, options)
            options = {}
    return builder.finish(Output(tensor, exponent) for tensor, exponent in content["outputs"])
