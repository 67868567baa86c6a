"""The shapes and types of a file's inputs."""

from collections.abc import Sequence

import numpy as np
import onnx

from bittrue.files import InputError, UnsupportedError, listing
from bittrue.files.values import Shape, check_size
from bittrue.graph import ops
from bittrue.importer.onnx.input_ports import Port, input_ports
from bittrue.importer.onnx.quantized.call import BYTES, Batch


def declared_inputs(graph: onnx.GraphProto) -> list[Port]:
    """Refuses inputs that a quantized file cannot have."""
    ports = input_ports(graph)
    for port in ports:
        if port.dtype.name not in ("float32", *BYTES):
            raise UnsupportedError(
                f"its input '{port.name}' is {port.dtype}. Export it with float32, int8 or uint8 inputs."
            )
        if len(port.shape) < 2:
            raise UnsupportedError(f"its input '{port.name}' has no axis beside the batch's. Export it with one.")
    if not ports:
        raise InputError("it has no inputs.")
    return ports


def batch_of(ports: Sequence[Port]) -> Batch:
    fixed_sizes = {port.shape[0] for port in ports if port.shape[0]}
    if len(fixed_sizes) > 1:
        raise UnsupportedError(
            f"the first axes of its inputs have the sizes {listing(sorted(fixed_sizes))}, so they are no batch. "
            "Export it with a batch axis in front of each input."
        )
    return Batch(size=max(fixed_sizes, default=1), is_free=not fixed_sizes)


def input_shapes(ports: Sequence[Port], candidates: Sequence[tuple[Shape, ...]]) -> tuple[Shape, ...]:
    """Without the batch axis. Where the file leaves a size open, the first of the candidates that fits settles it."""
    if all(all(port.shape[1:]) for port in ports):
        return tuple(port.shape[1:] for port in ports)
    for shapes in candidates:
        if len(shapes) == len(ports) and all(map(Port.takes_shape, ports, shapes)):
            return shapes
    declared = listing("x".join(str(size or "?") for size in port.shape[1:]) for port in ports)
    raise InputError(
        f"it leaves a size of its inputs open ({declared}), and no input of such a shape is given. "
        "Add --sample X.npy or --input-shape; in Python, an example."
    )


def value_of(port: Port, shape: Shape) -> ops.Value:
    check_size(shape)
    if port.dtype == np.float32:
        return ops.Value(shape, dtype="float32")
    limits = np.iinfo(port.dtype)
    return ops.Value(shape, int(limits.min), int(limits.max), dtype=port.dtype.name)
