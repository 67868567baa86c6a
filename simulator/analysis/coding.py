"""The way from a float model's data to its converted model, and back."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue.files import PathLike, existing, listing, place, reading, values, warn
from bittrue.files.values import HIGHEST, LOWEST, Array, Arrays, Shape
from bittrue.importer.tflite.building import value_of
from bittrue.importer.tflite.flatbuffer import read_network

ENTRY = "bittrue.conversion"  # in a TFLite file's metadata: the order of each port's axes, and the host's calls


@dataclass(frozen=True)
class Coding:
    encode: Callable[[Any], Any]  # a batch of floats as the model's input. A tuple stands for several, both ways
    decode: Callable[[Arrays], Any]  # the list of an engine's outputs, as a list of the float model's
    shapes: tuple[Shape, ...] | None = None  # of the float model's inputs, if they are known

    def floats(self, inputs: Any) -> Arrays:
        """A batch of the float model's inputs, checked. They are copies: torch warns of a file's read-only arrays."""
        arrays = values.as_shaped(inputs, self.shapes or [x.shape[1:] for x in values.as_arrays(inputs)])
        return [values.to_type(x, "float32").copy() for x in arrays]

    def encoded(self, floats: Arrays) -> tuple[Any, ...]:
        return tuple(values.as_arrays(self.encode(floats[0] if len(floats) == 1 else tuple(floats))))

    def decoded(self, outputs: Arrays) -> Arrays:
        return [values.as_array(y) for y in self.decode(outputs)]


def of_tflite(path: PathLike) -> Coding | None:
    """None for a file that `convert` did not write."""
    with reading(path, "a TFLite model"), place(path):
        if ENTRY not in (network := read_network(existing(path, "TFLite file").read_bytes())).metadata:
            return None
        orders = json.loads(network.metadata[ENTRY].tobytes())
        inputs = [
            (value_of(x), [0, *np.add(order, 1)]) for x, order in zip(network.inputs, orders["inputs"], strict=True)
        ]
        outputs = [
            (value_of(y), np.argsort(order) + 1) for y, order in zip(network.outputs, orders["outputs"], strict=True)
        ]
        shapes = tuple(tuple((0, *x.shape)[axis] for axis in np.argsort(order)[1:]) for x, order in inputs)
        if left := listing(dict.fromkeys(call for calls in orders["host"] for call in calls)):
            warn(
                f"{path}: leaves {left} to the host, so its outputs are scored without that, and a float model's with "
                "it. Give labels to suit, or in Python evaluate what bittrue.convert returns."
            )

    def encode(batch: Any) -> tuple[Array, ...]:
        steps = (
            (x + np.float32(to.zero_point * (to.scale or 1))) / np.float32(to.scale)
            for x, (to, _) in zip(values.as_arrays(batch), inputs)
        )
        return tuple(
            np.rint(x).clip(LOWEST, HIGHEST).astype(np.int8).transpose(order) for x, (_, order) in zip(steps, inputs)
        )

    def decode(results: Arrays) -> Arrays:
        real = (
            (y.astype(np.float32) - own.zero_point) * np.float32(own.scale) for y, (own, _) in zip(results, outputs)
        )
        return [y.transpose(0, *order) if len(order) else y[:, 0] for y, (_, order) in zip(real, outputs)]

    return Coding(encode, decode, shapes)
