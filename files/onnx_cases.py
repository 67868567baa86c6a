"""A model with its test vectors, in the folder layout of ONNX's own test cases.

    model.onnx
    data.json                       the tolerances, which are zero
    test_data_set_N/input_I.pb      input I of vector N, as a TensorProto with a batch of one
    test_data_set_N/output_I.pb     its expected output I

Golden sets and reduced test cases use it, so that other tools can run them.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from bittrue.files.values import Array, Arrays

MODEL = "model.onnx"
TOLERANCES = "data.json"
VECTOR_FOLDERS = "test_data_set_*"

# It has no line ending, which a version control system could convert, and so change its checksum.
_ZERO_TOLERANCES = b'{"atol": 0, "rtol": 0}'


def tensor_file(vector: int, side: str, index: int) -> str:
    """`side` is "input" or "output"."""
    return f"test_data_set_{vector}/{side}_{index}.pb"


def _serialized(tensor: onnx.TensorProto) -> bytes:
    """With a zero byte in it. Without one, Git may take the file for text, and convert its bytes 10 to CRLF."""
    if b"\0" not in tensor.SerializeToString():
        tensor.data_location = onnx.TensorProto.DEFAULT  # which changes nothing, and is stored as a zero
    return tensor.SerializeToString()


def _vector_files(
    vector: int, side: str, ports: Sequence[onnx.ValueInfoProto], batches: Sequence[Array]
) -> dict[str, bytes]:
    """One vector's inputs or outputs, in the types and under the names that the model declares."""
    files = {}
    for index, (port, batch) in enumerate(zip(ports, batches, strict=True)):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        values = batch[vector : vector + 1] + 0  # adding 0 turns -0.0 into 0.0
        tensor = numpy_helper.from_array(values.astype(dtype), port.name)
        files[tensor_file(vector, side, index)] = _serialized(tensor)
    return files


def as_files(model: onnx.ModelProto, inputs: Sequence[Array], outputs: Sequence[Array]) -> dict[str, bytes]:
    """The content of each file of the test case, by its path. Each row of the batch becomes one vector."""
    files = {MODEL: model.SerializeToString(deterministic=True), TOLERANCES: _ZERO_TOLERANCES}
    for vector in range(len(inputs[0])):
        files |= _vector_files(vector, "input", model.graph.input, inputs)
        files |= _vector_files(vector, "output", model.graph.output, outputs)
    return files


def as_one_vector(model: onnx.ModelProto, inputs: Sequence[Array], outputs: Sequence[Array]) -> dict[str, bytes]:
    """Like `as_files`, for arrays that have just the shapes and types that the model declares."""
    files = {MODEL: model.SerializeToString(deterministic=True), TOLERANCES: _ZERO_TOLERANCES}
    for side, ports, arrays in (("input", model.graph.input, inputs), ("output", model.graph.output, outputs)):
        for index, (port, array) in enumerate(zip(ports, arrays, strict=True)):
            files[tensor_file(0, side, index)] = _serialized(numpy_helper.from_array(array, port.name))
    return files


def read_tensor(content: bytes) -> Array:
    """The content of one `.pb` file, as a batch of one."""
    tensor = onnx.load_tensor_from_string(content)
    if tensor.data_location != onnx.TensorProto.DEFAULT:
        raise ValueError("its data lies in another file")
    array = numpy_helper.to_array(tensor)
    if array.dtype.kind not in "biuf" or array.shape[:1] != (1,):
        raise ValueError("it is not one input's numbers")
    return np.asarray(array)


def stacked(read: Callable[[str], bytes], side: str, tensors: int, vectors: int) -> Arrays:
    """A batch of all the vectors, for each of the model's inputs or outputs. `read` gives the content of a file."""
    batches = []
    for index in range(tensors):
        rows = [read_tensor(read(tensor_file(vector, side, index))) for vector in range(vectors)]
        batches.append(np.concatenate(rows))
    return batches
