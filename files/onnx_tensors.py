"""ONNX tensors as arrays and back, with 4-bit integers in the types of ml_dtypes.

onnx 1.16, which the vendor's tools pin, reads such integers as another type, and cannot write them from an array.
"""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from bittrue.files.values import Array

_FOUR_BIT_TYPES: dict[int, np.dtype] = {
    TensorProto.INT4: np.dtype(ml_dtypes.int4),
    TensorProto.UINT4: np.dtype(ml_dtypes.uint4),
}


def to_array(tensor: TensorProto) -> Array:
    values = numpy_helper.to_array(tensor)
    if tensor.data_type in _FOUR_BIT_TYPES:
        return values.astype(np.int8).astype(_FOUR_BIT_TYPES[tensor.data_type])
    return values


def from_array(values: Array, name: str) -> TensorProto:
    for data_type, dtype in _FOUR_BIT_TYPES.items():
        if values.dtype == dtype:
            return helper.make_tensor(name, data_type, values.shape, values.astype(np.int8).ravel().tolist())
    return numpy_helper.from_array(values, name)
