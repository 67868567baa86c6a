"""The shapes and types of a file's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from bittrue.files import InputError, UnsupportedError, listing
from bittrue.files.values import Shape, check_size
from bittrue.graph import ops
from bittrue.importer.onnx.quantized.call import BYTES, Batch


class Port(NamedTuple):
    name: str
    dtype: str
    sizes: tuple[int | None, ...]  # with the batch axis first, and None for a size that is left open


def declared_inputs(graph: onnx.GraphProto) -> list[Port]:
    """Some exporters also list the weights as inputs, and those are left out."""
    constants = {tensor.name for tensor in graph.initializer}
    ports = []
    for port in graph.input:
        if port.name in constants:
            continue
        tensor_type = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name
        sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor_type.shape.dim)
        if dtype not in ("float32", *BYTES):
            raise UnsupportedError(f"its input '{port.name}' is {dtype}. Export it with float32, int8 or uint8 inputs.")
        if len(sizes) < 2:
            raise UnsupportedError(f"its input '{port.name}' has no axis beside the batch's. Export it with one.")
        ports.append(Port(port.name, dtype, sizes))
    if not ports:
        raise InputError("it has no inputs.")
    return ports


def batch_of(ports: Sequence[Port]) -> Batch:
    fixed_sizes = {port.sizes[0] for port in ports if port.sizes[0]}
    if len(fixed_sizes) > 1:
        raise UnsupportedError(
            f"the first axes of its inputs have the sizes {listing(sorted(fixed_sizes))}, so they are no batch. "
            "Export it with a batch axis in front of each input."
        )
    return Batch(size=max(fixed_sizes, default=1), is_free=not fixed_sizes)


def _fits(port: Port, shape: Shape) -> bool:
    sizes = port.sizes[1:]
    return len(sizes) == len(shape) and all(size in (None, wanted) for size, wanted in zip(sizes, shape))


def input_shapes(ports: Sequence[Port], candidates: Sequence[tuple[Shape, ...]]) -> tuple[Shape, ...]:
    """Without the batch axis. Where the file leaves a size open, the first of the candidates that fits settles it."""
    if all(all(port.sizes[1:]) for port in ports):
        return tuple(tuple(size or 0 for size in port.sizes[1:]) for port in ports)
    for shapes in candidates:
        if len(shapes) == len(ports) and all(map(_fits, ports, shapes)):
            return shapes
    declared = listing("x".join(str(size or "?") for size in port.sizes[1:]) for port in ports)
    raise InputError(
        f"it leaves a size of its inputs open ({declared}), and no input of such a shape is given. "
        "Add --sample X.npy or --input-shape; in Python, an example."
    )


def value_of(port: Port, shape: Shape) -> ops.Value:
    check_size(shape)
    if port.dtype == "float32":
        return ops.Value(shape, dtype="float32")
    limits = np.iinfo(port.dtype)
    return ops.Value(shape, int(limits.min), int(limits.max), dtype=port.dtype)
