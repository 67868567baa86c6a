"""The float model that is scored beside the chip's, as a function of the same data."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from bittrue.files import InputError, PathLike, brief, listing, values
from bittrue.files.values import Arrays
from bittrue.graph.model import Model
from bittrue.simulator.analysis.evaluation import Predictor

if TYPE_CHECKING:
    import onnx


def onnx_predictor(file: "onnx.ModelProto", path: PathLike, optimize: bool = True) -> Predictor:
    """For batches of any size, whatever the file's is."""
    import onnx

    from bittrue.simulator.engines.onnxruntime.runtime import session
    from bittrue.simulator.engines.threads import default_threads

    try:
        opened = session(file, default_threads(), optimize=optimize)
    except Exception as error:
        raise InputError(f"{path}: ONNX Runtime cannot load it: {brief(error)}. Export it again.") from error
    ports = opened.get_inputs()
    declared = {x.name: x.type.tensor_type.elem_type for x in file.graph.input}
    types = [onnx.helper.tensor_dtype_to_np_dtype(declared[x.name]) for x in ports]
    fixed = next((x.shape[0] for x in ports if x.shape and isinstance(x.shape[0], int)), 0)

    def run(inputs: Arrays) -> Arrays:
        count, parts = len(inputs[0]), []
        if wrong := [kind for x, kind in zip(inputs, types) if kind.kind != "f" and (x.astype(kind) != x).any()]:
            raise InputError(
                f"{path}: takes {wrong[0]}, which does not hold these inputs. Give the data that it takes."
            )
        for part in values.split(tuple(inputs), rows := fixed or count):
            full = [np.resize(x, (rows, *x.shape[1:])) for x in part]  # a last part that is short is repeated
            try:
                feed = {port.name: x.astype(kind) for port, kind, x in zip(ports, types, full, strict=True)}
                parts.append(opened.run(None, feed))
            except Exception as error:
                raise InputError(
                    f"{path}: takes {listing(x.shape for x in ports)}, and fails on {listing(x.shape for x in full)}: "
                    f"{brief(error)}. Give the file that was converted."
                ) from error
        # A file for one input may have squeezed its batch axis away.
        return [(np.concatenate if ys[0].shape[:1] == (rows,) else np.stack)(ys)[:count] for ys in zip(*parts)]

    return run


def _plain_module(module: Any) -> Predictor:
    import torch

    from bittrue.layers.capture.deploy import private_copy
    from bittrue.layers.capture.tracing import tensors_in

    model = private_copy(module)

    def run(inputs: Arrays) -> Arrays:
        try:
            with torch.no_grad():
                return [y.numpy() for y in tensors_in(model(*map(torch.from_numpy, inputs)))]
        except Exception as error:
            raise InputError(
                f"forward raised {type(error).__name__}: {brief(error)}. Give the model that was converted."
            ) from error

    return run


def open_float_model(float_model: Any, model: Model, is_converted: bool) -> Predictor:
    """For a converted model, the module or ONNX file that it came from. For any other, its trained module."""
    is_file = isinstance(float_model, str | os.PathLike)
    if is_converted:
        from bittrue.files.onnx_reading import read_onnx

        return onnx_predictor(read_onnx(float_model), float_model) if is_file else _plain_module(float_model)
    from bittrue.layers.base import chip_layers
    from bittrue.layers.capture.captured import Captured
    from bittrue.layers.capture.deploy import copy_of
    from bittrue.simulator.analysis.twin import Twin

    if is_file or not isinstance(model, Captured) or not chip_layers(copy_of(float_model)):
        raise InputError(
            "the float model is not the chip's model before quantization. Give both as modules of the same chip "
            "layers, or evaluate what bittrue.convert returns, on float data."
        )
    twin = Twin(float_model, model)
    return lambda inputs: twin.outputs(values.typed(inputs, None))
