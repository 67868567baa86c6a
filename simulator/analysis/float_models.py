"""The float model that is scored beside the quantized one, as a function of the same data.

It is one of three things: the ONNX or TFLite file or the torch module that was converted or quantized, or a module of
chip layers with its trained weights.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from bittrue.files import InputError, PathLike, brief, listing, reading, values
from bittrue.files.values import Array, Arrays, Batch
from bittrue.graph.model import Model
from bittrue.graph.port_quantization import PortQuantization, Quantization
from bittrue.importer.source import names_tflite, tflite_content

if TYPE_CHECKING:
    import onnx

Predictor = Callable[[Arrays], Arrays]  # from a batch of the data to a model's outputs


class _OnnxPredictor:
    """Runs a file on ONNX Runtime, on batches of any size, even if the file fixes its own."""

    def __init__(self, file: "onnx.ModelProto", path: PathLike, optimize: bool) -> None:
        from onnx.helper import tensor_dtype_to_np_dtype

        from bittrue.files.onnx_sessions import session
        from bittrue.simulator.engines.threads import default_threads

        try:
            self._session = session(file, default_threads(), optimize=optimize)
        except Exception as error:
            raise InputError(f"{path}: ONNX Runtime cannot load it: {brief(error)}. Export it again.") from error
        self._path = path
        self._ports = self._session.get_inputs()
        element_types = {port.name: port.type.tensor_type.elem_type for port in file.graph.input}
        self._dtypes = [tensor_dtype_to_np_dtype(element_types[port.name]) for port in self._ports]
        fixed_sizes = [port.shape[0] for port in self._ports if port.shape and isinstance(port.shape[0], int)]
        self._fixed_rows = fixed_sizes[0] if fixed_sizes else 0

    def _require_representable(self, inputs: Arrays) -> None:
        for array, dtype in zip(inputs, self._dtypes):
            if dtype.kind != "f" and (array.astype(dtype) != array).any():
                raise InputError(
                    f"{self._path}: takes {dtype}, which does not hold these inputs. Give the data that it takes."
                )

    def _run(self, batch: Batch, rows: int) -> Arrays:
        """A batch that is shorter than `rows` is filled up by repeating it."""
        filled = [np.resize(array, (rows, *array.shape[1:])) for array in batch]
        try:
            inputs = zip(self._ports, self._dtypes, filled, strict=True)
            return self._session.run(None, {port.name: array.astype(dtype) for port, dtype, array in inputs})
        except Exception as error:
            raise InputError(
                f"{self._path}: takes {listing(port.shape for port in self._ports)}, and fails on "
                f"{listing(array.shape for array in filled)}: {brief(error)}. "
                "Give the file that was converted or quantized."
            ) from error

    def __call__(self, inputs: Arrays) -> Arrays:
        self._require_representable(inputs)
        count = len(inputs[0])
        rows = self._fixed_rows or count
        runs = [self._run(batch, rows) for batch in values.split(tuple(inputs), rows)]
        return [_joined(parts, rows)[:count] for parts in zip(*runs)]


def _joined(parts: tuple[Array, ...], rows: int) -> Array:
    has_batch_axis = parts[0].shape[:1] == (rows,)  # a file for one input may have squeezed it away
    return np.concatenate(parts) if has_batch_axis else np.stack(parts)


def onnx_predictor(file: "onnx.ModelProto", path: PathLike, optimize: bool = True) -> Predictor:
    """`path` is only for messages."""
    return _OnnxPredictor(file, path, optimize)


def _tflite_predictor(path: PathLike) -> Predictor:
    from bittrue.files.tflite.reader import read_network
    from bittrue.simulator.engines.litert.float_file import FloatTFLiteFile

    content = tflite_content(path)
    with reading(path, "a TFLite model"):
        network = read_network(content)
    file = FloatTFLiteFile(content, network, path)
    return lambda inputs: file.run(inputs, network.outputs)


def _module_predictor(module: Any) -> Predictor:
    """For a plain torch module."""
    import torch

    from bittrue.layers.capture.deploy import private_copy
    from bittrue.layers.capture.tracing import tensors_in

    model = private_copy(module)

    def predict(inputs: Arrays) -> Arrays:
        try:
            with torch.no_grad():
                outputs = model(*(torch.from_numpy(array) for array in inputs))
                return [output.numpy() for output in tensors_in(outputs)]
        except Exception as error:
            raise InputError(
                f"forward raised {type(error).__name__}: {brief(error)}. Give the model that was converted."
            ) from error

    return predict


def _twin_predictor(float_model: Any, model: Model) -> Predictor:
    """For a trained module of chip layers. It takes the chip's input, and answers in the chip's numbers."""
    from bittrue.layers.base import chip_layers
    from bittrue.layers.capture.captured import Captured
    from bittrue.layers.capture.deploy import copy_of
    from bittrue.simulator.analysis.twin import FloatTwin

    is_file = isinstance(float_model, str | os.PathLike)
    if is_file or not isinstance(model, Captured) or not chip_layers(copy_of(float_model)):
        raise InputError(
            "the float model is not the chip's model before quantization. Give both as modules of the same chip "
            "layers, or evaluate what bittrue.convert returns, on float data."
        )
    twin = FloatTwin(float_model, model)
    return lambda inputs: twin.outputs(values.typed(inputs, None))


def _in_own_numbers(predict: Predictor, model: Model) -> Predictor:
    """For a quantized ONNX file's float model. Where the file has a port of integers, that model has real numbers."""
    ports = PortQuantization.of_graph(model.graph)
    output_ports = [] if model.tail else ports.outputs

    def to_reals(array: Array, port: Quantization) -> Array:
        reals = array.astype(np.float32)
        return reals if port.scale is None else (reals - port.zero_point) * port.scale

    def in_own_numbers(inputs: Arrays) -> Arrays:
        outputs = predict(list(map(to_reals, inputs, ports.inputs)))
        for index, (output, port) in enumerate(zip(outputs, output_ports)):
            if port.scale is not None:
                outputs[index] = output / port.scale + port.zero_point
        return outputs

    return in_own_numbers


def open_float_model(float_model: Any, model: Model, on_real_data: bool) -> Predictor:
    """The module or ONNX file that a converted model or a quantized ONNX file came from, or else a trained module."""
    if on_real_data:
        return _plain_predictor(float_model)
    if model.target.has_ports_of_float_model:
        return _in_own_numbers(_plain_predictor(float_model), model)
    return _twin_predictor(float_model, model)


def _plain_predictor(float_model: Any) -> Predictor:
    if not isinstance(float_model, str | os.PathLike):
        return _module_predictor(float_model)
    if names_tflite(float_model):
        return _tflite_predictor(float_model)
    from bittrue.files.onnx_reading import read_onnx

    return onnx_predictor(read_onnx(float_model), float_model)
