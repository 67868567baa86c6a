"""The batch size that an ONNX file takes, and whether a calibration suits its inputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from bittrue.files import InputError
from bittrue.files.values import check_size
from bittrue.importer.onnx.input_ports import Port, input_ports
from bittrue.importer.onnx.quantized.float_network import QuantizedActivation


def _flattens_to_one_row(graph: onnx.GraphProto) -> bool:
    """Whether a Reshape makes a matrix of one row of a tensor that depends on the inputs."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    varying = {port.name for port in input_ports(graph)}
    for node in graph.node:
        if node.op_type == "Constant":
            stored[node.output[0]] = node.attribute[0].t
        if node.op_type == "Shape" or varying.isdisjoint(node.input):
            continue
        varying.update(node.output)
        shape = stored.get(node.input[1]) if node.op_type == "Reshape" else None
        if shape is not None and list(shape.dims) == [2] and numpy_helper.to_array(shape)[0] == 1:
            return True
    return False


def fixed_batch_of(graph: onnx.GraphProto) -> int | None:
    """None if the file takes any batch size. Some declare an open one, and yet flatten to one row."""
    shape = input_ports(graph)[0].shape
    if shape and shape[0]:
        return shape[0]
    return 1 if _flattens_to_one_row(graph) else None


def zeros_for(ports: Sequence[Port], file_name: str) -> tuple[Tensor, ...]:
    """A batch of one input, for a conversion without a calibration."""
    if not all(port.shape and all(port.shape[1:]) for port in ports):
        raise InputError(f"{file_name}: leaves its input's size open. Add --calibration X.npy to fix it.")
    for port in ports:
        check_size(port.shape[1:])
    return tuple(torch.zeros(1, *port.shape[1:]) for port in ports)


def _holds(dtype: np.dtype, x: Tensor) -> bool:
    """Whether an integer or boolean type has all these values."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return torch.equal(x, x.round().clamp(float(low), float(high)))


def require_suitable(
    ports: Sequence[Port], batch: Sequence[Tensor], file_name: str, quantized_ports: Mapping[str, QuantizedActivation]
) -> None:
    """`quantized_ports` has those that the original file takes as bytes, and that stand for real values here."""
    for port, x in zip(ports, batch):
        if not port.takes_shape(x.shape[1:]):
            raise InputError(
                f"the calibration has inputs of shape {tuple(x.shape[1:])}, and '{port.name}' of {file_name} takes "
                f"{tuple(size or 'any' for size in port.shape[1:])}. Give them so, with the channels where it has them."
            )
    for port, x in zip(ports, batch):
        quantized = quantized_ports.get(port.name)
        if quantized is not None and not quantized.is_identity and _holds(np.dtype(quantized.dtype), x):
            raise InputError(
                f"'{quantized.tensor}' of {file_name} takes quantized {quantized.dtype}, and the calibration "
                "holds only whole numbers of that range, which can be those integers or the real values that they "
                f"stand for. Give the real values, {quantized.formula}."
            )
        if port.dtype.kind in "biu" and not _holds(port.dtype, x):
            raise InputError(
                f"'{port.name}' of {file_name} takes {port.dtype}, which does not hold the calibration's values, "
                f"from {x.min():g} to {x.max():g}. Give the integers that the file takes, without scaling them."
            )
