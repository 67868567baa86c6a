"""The inputs that an ONNX file declares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bittrue.files.values import Shape


@dataclass(frozen=True)
class Port:
    name: str
    shape: Shape  # with the batch axis. A size that is left open is 0, and the shape is empty if even the rank is
    dtype: np.dtype

    @property
    def takes_integers(self) -> bool:
        return self.dtype.kind in "iu"

    def takes_shape(self, shape: Sequence[int]) -> bool:
        """Whether it takes inputs of this shape, which has no batch axis."""
        if not self.shape:
            return True
        sizes = self.shape[1:]
        return len(shape) == len(sizes) and all(declared in (0, size) for declared, size in zip(sizes, shape))


def input_ports(graph: onnx.GraphProto) -> list[Port]:
    """Some exporters also list the weights as inputs, and those are left out."""
    constants = {tensor.name for tensor in graph.initializer}
    ports = []
    for declared in graph.input:
        if declared.name in constants:
            continue
        tensor_type = declared.type.tensor_type
        shape = tuple(max(size.dim_value, 0) for size in tensor_type.shape.dim)
        ports.append(Port(declared.name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)))
    return ports
