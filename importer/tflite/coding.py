"""`encode` and `decode` for a TFLite file that `convert` wrote, from its ports' scales and its metadata."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bittrue.files import PathLike, place, reading, values
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.files.tflite.model import Network
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Array, Arrays, Shape
from bittrue.graph.coding import Coding
from bittrue.graph.ops import Value
from bittrue.importer.source import tflite_content
from bittrue.importer.tflite.layer_builder import value_of


@dataclass(frozen=True)
class Port:
    """An input or output of a converted TFLite file. Its axis `i` is the float model's axis `order[i]`."""

    shape: Shape
    scale: float
    zero_point: int
    order: Shape

    @classmethod
    def of(cls, value: Value, order: list[int]) -> "Port":
        if value.scale is None:
            raise ValueError("an input or output has no scale")
        return cls(value.shape, value.scale, value.zero_point, tuple(order))

    @property
    def float_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in np.argsort(self.order))

    def encode(self, real: Array) -> Array:
        stored = values.quantize(real, self.scale, self.zero_point)
        return stored.transpose(0, *np.add(self.order, 1))

    def in_float_layout(self, stored: Array) -> Array:
        if not self.order:  # the float model gives one number for each input, without an axis
            return stored[:, 0]
        return stored.transpose(0, *np.argsort(self.order) + 1)

    def decode(self, stored: Array) -> Array:
        return self.in_float_layout((stored.astype(np.float32) - self.zero_point) * np.float32(self.scale))


class Ports(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    left_out: tuple[tuple[str, ...], ...]  # for each output, the calls that are left to the host


def ports_of(network: Network) -> Ports:
    """For a file that `convert` wrote."""
    noted = json.loads(network.metadata[CONVERSION_ENTRY].tobytes())
    inputs = [Port.of(value_of(x), order) for x, order in zip(network.inputs, noted["inputs"], strict=True)]
    outputs = [Port.of(value_of(y), order) for y, order in zip(network.outputs, noted["outputs"], strict=True)]
    return Ports(inputs, outputs, tuple(tuple(calls) for calls in noted["host"]))


def of_tflite(path: PathLike) -> Coding | None:
    """None for a file that `convert` did not write."""
    return of_content(tflite_content(path), path)


def of_content(content: bytes, name: PathLike) -> Coding | None:
    """Like `of_tflite`, from the file's bytes. `name` is only for messages."""
    with reading(name, "a TFLite model"), place(name):
        network = read_network(content)
        if CONVERSION_ENTRY not in network.metadata:
            return None
        inputs, outputs, left_out = ports_of(network)
        shapes = tuple(port.float_shape for port in inputs)

    def encode(batch: Any) -> tuple[Array, ...]:
        return tuple(port.encode(x) for port, x in zip(inputs, values.as_arrays(batch)))

    def decode(results: Arrays) -> Arrays:
        return [port.decode(y) for port, y in zip(outputs, results)]

    return Coding(encode, decode, shapes, left_out)
