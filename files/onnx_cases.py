"""ONNX's test-data convention: `model.onnx`, `data.json`, and a `test_data_set_N` folder for each input."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from bittrue.files.values import Array, Arrays

MODEL, TOLERANCES, VECTOR_FOLDERS = "model.onnx", "data.json", "test_data_set_*"


def tensor_file(vector: int, side: str, index: int) -> str:
    return f"test_data_set_{vector}/{side}_{index}.pb"


def as_files(model: onnx.ModelProto, inputs: Sequence[Array], outputs: Sequence[Array]) -> dict[str, bytes]:
    """Each row of the batch becomes a data set of its own, in the types and under the names that the model declares."""
    # With no line ending in it, no version control system can change its checksum.
    files = {MODEL: model.SerializeToString(deterministic=True), TOLERANCES: b'{"atol": 0, "rtol": 0}'}
    for vector in range(len(inputs[0])):
        for side, ports, arrays in (("input", model.graph.input, inputs), ("output", model.graph.output, outputs)):
            for index, (port, array) in enumerate(zip(ports, arrays, strict=True)):
                dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
                values = (array[vector : vector + 1] + 0).astype(dtype)  # adding 0 turns -0.0 into 0.0
                files[tensor_file(vector, side, index)] = numpy_helper.from_array(values, port.name).SerializeToString()
    return files


def read_tensor(content: bytes) -> Array:
    tensor = onnx.load_tensor_from_string(content)
    if tensor.data_location != onnx.TensorProto.DEFAULT:
        raise ValueError("its data lies in another file")
    array = numpy_helper.to_array(tensor)
    if array.dtype.kind not in "biuf" or array.shape[:1] != (1,):
        raise ValueError("it is not one input's numbers")
    return np.asarray(array)


def stacked(read: Callable[[str], bytes], side: str, tensors: int, vectors: int) -> Arrays:
    """The inputs or the outputs of all data sets, as batches. `read` gives the content of a file."""
    return [
        np.concatenate([read_tensor(read(tensor_file(vector, side, index))) for vector in range(vectors)])
        for index in range(tensors)
    ]
