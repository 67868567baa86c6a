"""A function of one or two bytes as a table, which the native engine looks up in one step."""

from collections.abc import Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import interpreter, ops
from bittrue.importer.tflite.layer_builder import LayerBuilder


def every_pair() -> tuple[Array, Array]:
    """Two operands that broadcast to all 256 by 256 pairs of int8."""
    every_byte = np.arange(LOWEST, HIGHEST + 1)
    return every_byte[:, None], every_byte[None, :]


class Evaluation:
    """A body whose operations are computed as they are added. Its operands are called "0", "1" and so on."""

    def __init__(self, *operands: Array) -> None:
        self.tensors = {str(index): x for index, x in enumerate(operands)}
        self.operands = list(self.tensors)

    def add(self, op: ops.Op, *inputs: str) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = interpreter.evaluate(op, *(self.tensors[x] for x in inputs))
        return name


def look_up_pairs(layer: LayerBuilder, operands: Sequence[str], results: Array) -> str:
    """`results` are those for `every_pair`."""
    first, second = operands
    layer.reserve(results.size)
    shifted = layer.add(ops.Rescale(left_shift=8), first)
    index = layer.add(ops.Elementwise("add", broadcasts=True), shifted, second)
    return layer.add(ops.Table(results.astype(np.int8).ravel(), 256 * LOWEST + LOWEST), index)
