"""The encoding of a TFLite file that `convert` wrote, or that was exported from a converted model."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bittrue.files import InputError, PathLike, place, reading
from bittrue.files.tflite.metadata import CHIP_EXPORT_ENTRY, CONVERSION_ENTRY
from bittrue.files.tflite.model import Network, Tensor
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Array, Shape
from bittrue.graph.conversion_record import ENCODING_ENTRY
from bittrue.graph.encoding import Encoding, InputEncoding, Move, OutputDecoding, Reshape
from bittrue.graph.encoding.layout import transposing
from bittrue.graph.ops import Value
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

    def in_float_layout(self, stored: Array) -> Array:
        if not self.order:  # the float model gives one number for each input, without an axis
            return stored[:, 0]
        return stored.transpose(0, *np.argsort(self.order) + 1)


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


def _from_ports(network: Network) -> Encoding:
    """Earlier releases stored only the order of each port's axes, and the names of the host's calls."""
    ports = ports_of(network)
    inputs = [
        InputEncoding(
            port.float_shape, port.scale, zero_point=port.zero_point, ties="away", layout=transposing(port.order)
        )
        for port in ports.inputs
    ]
    outputs = [
        OutputDecoding(port.shape, port.scale, port.zero_point, layout=to_float_layout(port.order), left_out=calls)
        for port, calls in zip(ports.outputs, ports.left_out, strict=True)
    ]
    return Encoding(tuple(inputs), tuple(outputs))


def to_float_layout(order: Shape) -> tuple[Move, ...]:
    """For an output whose axes are the float model's in this order. Where that has none, the file has one of size 1."""
    return transposing(np.argsort(order).tolist()) if order else (Reshape(()),)


def _with_scale_of_port(index: int, encoding: InputEncoding, port: Tensor) -> InputEncoding:
    is_plain = encoding.origin == 0 and not isinstance(encoding.scale, list)
    if is_plain:
        return replace(encoding, scale=port.scale, zero_point=port.zero_point)
    is_same_scale = isinstance(encoding.scale, list) or encoding.scale == port.scale
    if not is_same_scale or encoding.zero_point != port.zero_point:
        raise InputError(
            f"its input {index} no longer has the scale and zero point that its encoding was written for. Undo the "
            "edit, or convert the model again."
        )
    return encoding


def _with_scales_of_ports(encoding: Encoding, network: Network) -> Encoding:
    """The ports' own scales count, since another tool may have changed them and left the metadata as it was."""
    inputs = zip(encoding.inputs, network.inputs, strict=True)
    outputs = zip(encoding.outputs, network.outputs)
    return Encoding(
        inputs=tuple(_with_scale_of_port(index, stored, port) for index, (stored, port) in enumerate(inputs)),
        outputs=tuple(replace(stored, scale=port.scale, zero_point=port.zero_point) for stored, port in outputs),
    )


def read_encoding(content: bytes, name: PathLike) -> Encoding | None:
    """None for a file that has none. `name` is only for messages."""
    with reading(name, "a TFLite model"), place(name):
        network = read_network(content)
        if ENCODING_ENTRY not in network.metadata:
            return _from_ports(network) if CONVERSION_ENTRY in network.metadata else None
        encoding = Encoding.from_json(network.metadata[ENCODING_ENTRY].tobytes())
        return encoding if CHIP_EXPORT_ENTRY in network.metadata else _with_scales_of_ports(encoding, network)
