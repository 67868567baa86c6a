"""The host's tail of a TFLite file: the float operators that follow its last DEQUANTIZE.

This module finds them, and `onnx_tail.py` makes them runnable.
"""

import json
import math
from dataclasses import replace

from bittrue.files.tflite.metadata import INDICES_ENTRY
from bittrue.files.tflite.model import Network, Operator, Tensor, metadata_entry
from bittrue.importer.tflite import naming, variables
from bittrue.importer.tflite.operators import READERS, signature

_MOST_MOVED = 2**24  # positions that float32 tells apart


def _is_exact(operator: Operator) -> bool:
    return operator.kind in variables.WITHOUT_A_LAYER or signature(operator) in READERS.get(operator.kind, ())


def only_moves(operator: Operator) -> bool:
    """The importer takes no other operator on floats."""
    return _is_exact(operator) and signature(operator) == "float32"


def _has_form(operator: Operator) -> bool:
    from bittrue.importer.tflite.float_forms import FORMS  # this needs onnx, and most files have no tail

    sizes = [math.prod(tensor.shape) for tensor in operator.inputs if tensor is not None]
    if only_moves(operator):
        return sum(sizes) <= _MOST_MOVED
    return operator.kind in FORMS and signature(operator) in ("float32", "float32 -> int32", "float32 -> int64")


def tail_operators(network: Network) -> list[Operator]:
    """Empty if there are none, or if any of them has no form here. The importer then lists what it cannot read."""
    dequantized: set[Tensor] = set()
    inexact: set[Tensor] = set()
    found = []
    for operator in network.operators:
        is_after_dequantize = not dequantized.isdisjoint(operator.inputs)
        if not inexact.isdisjoint(operator.inputs) or (is_after_dequantize and not _is_exact(operator)):
            found.append(operator)
            inexact.update(operator.outputs)
        elif operator.kind == "DEQUANTIZE" or (is_after_dequantize and only_moves(operator)):
            dequantized.update(operator.outputs)
    known = dequantized | inexact
    operands = [tensor for operator in found for tensor in operator.inputs if tensor is not None]
    reads_nothing_else = all(tensor in known or tensor.data is not None for tensor in operands)
    return found if reads_nothing_else and all(map(_has_form, found)) else []


def without_tail(network: Network) -> Network:
    """The operators ahead of the tail, under their own indices. Its outputs are what the tail and the file's need.

    A network that has no tail is returned itself.
    """
    tail = set(tail_operators(network))
    if not tail:
        return network
    kept = {i: x for i, x in zip(naming.operator_indices(network), network.operators) if x not in tail}
    results = {tensor for operator in kept.values() for tensor in operator.outputs}
    wanted = [*network.outputs, *(tensor for x in network.operators if x in tail for tensor in x.inputs)]
    outputs = list(dict.fromkeys(tensor for tensor in wanted if tensor is not None and tensor in results))
    metadata = network.metadata | {INDICES_ENTRY: metadata_entry(json.dumps(list(kept)).encode())}
    return replace(network, operators=list(kept.values()), outputs=outputs, metadata=metadata)
