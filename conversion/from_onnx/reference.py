"""Running copies of an ONNX file on ONNX Runtime, so that it can judge how bittrue reads the file.

Rounding would hide a misreading, so the copies compute in float32. An argmax or a softmax would hide it too, so the
copies also return the tensors ahead of those.
"""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bittrue.files import InputError, PathLike, UnsupportedError, brief
from bittrue.files.values import Array
from bittrue.simulator.analysis.float_models import Predictor, onnx_predictor

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# ONNX Runtime lags behind the opsets of the onnx package. Every supported release runs this one. The later ones give
# the operators that convert only further types and attributes, and ONNX Runtime refuses a node that uses those.
_SETTLED_OPSET = 22
_IR_VERSION = 10  # which every supported ONNX Runtime loads. Later ones only add types that do not convert


def _store_as_float32(tensor: TensorProto) -> None:
    if tensor.data_type in _OTHER_FLOATS:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def _in_float32(file: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A copy that returns these tensors, with float32 for every floating-point type. Integers stay as they are."""
    file = copy.deepcopy(file)
    file.ir_version = min(file.ir_version, _IR_VERSION)
    graph = file.graph
    del graph.value_info[:]
    del graph.output[:]
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
    for port in graph.input:
        if port.type.tensor_type.elem_type in _OTHER_FLOATS:
            port.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in graph.initializer:
        _store_as_float32(tensor)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.TENSOR:
                _store_as_float32(attribute.t)
            elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _OTHER_FLOATS:
                attribute.i = TensorProto.FLOAT
    return file


def _with_settled_opset(file: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares an opset which ONNX Runtime has. One that even the onnx package does not know is kept."""
    file = copy.deepcopy(file)
    for opset in file.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version <= onnx.defs.onnx_opset_version():
            opset.version = min(opset.version, _SETTLED_OPSET)
    return file


def _predictor(file: onnx.ModelProto, path: PathLike) -> Predictor:
    try:
        return onnx_predictor(file, path, optimize=False)
    except InputError:  # onnx's own default opset is often newer than ONNX Runtime's latest
        return onnx_predictor(_with_settled_opset(file), path, optimize=False)


def run(file: onnx.ModelProto, path: PathLike, names: Sequence[str], batch: Sequence[Array]) -> dict[str, Array]:
    """The values of these tensors. `path` is only for messages."""
    try:
        values = _predictor(_in_float32(file, names), path)(list(batch))
    except InputError as error:
        raise UnsupportedError(
            f"{path}: ONNX Runtime cannot run it, so bittrue cannot check how it reads the file: "
            f"{brief(error.__cause__ or error)}\n"
            "Export it again with an opset that the installed onnxruntime has, or convert the torch model."
        ) from error
    return dict(zip(names, values))
