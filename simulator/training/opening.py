"""A model that is loaded, or named by its file, as a trainable module."""

from typing import Any

from torch import nn

from bittrue.files import InputError, UnsupportedError
from bittrue.graph.model import Model, settled
from bittrue.importer.source import Source, kind_of
from bittrue.layers.base import chip_layers
from bittrue.layers.trainable.module import Trainable
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile
from bittrue.simulator.loading.integer_files import ON_ITS_RUNTIME
from bittrue.simulator.loading.sources import open_with_example
from bittrue.simulator.training.onnx_file import OnnxWeights
from bittrue.simulator.training.tflite_file import TFLiteWeights

_REMEDY = (
    "Give a TFLite or quantized ONNX file, what bittrue.load reads from one, or what bittrue.convert returns for a "
    "float model."
)
_CHIP_REMEDY = (
    "A MAX7800x model trains as its own chip layers: load its trained checkpoint into the module of its model file. "
    "For a conversion, give the path of its folder, or what bittrue.convert returns as a whole."
)


def _of_loaded(model: Model) -> Trainable:
    if isinstance(model.file, StandardFile):
        return Trainable(TFLiteWeights(model, model.file.name.removesuffix(ON_ITS_RUNTIME)))
    if isinstance(model.file, QuantizedOnnxFile):
        return Trainable(OnnxWeights(model))
    if model.target.has_simulate_mode:
        raise UnsupportedError(f"trainable: the model is for the {model.target.name}. {_CHIP_REMEDY}")
    raise UnsupportedError(
        "trainable: the model is an export of bittrue's, whose weights cannot be written back. Train the TFLite or "
        "quantized ONNX file that it was exported from, and export that again."
    )


def open_file(source: Source, example: Any) -> Trainable:
    if kind_of(source.model) != "export":
        raise UnsupportedError(f"{source.model}: is no TFLite or quantized ONNX file. {_CHIP_REMEDY}")
    return _of_loaded(open_with_example(source, example))


def open_object(given: Any) -> Trainable:
    model = settled(given)
    if not isinstance(model, Model):
        is_of_chip_layers = isinstance(model, nn.Module) and chip_layers(model)
        raise InputError(
            f"trainable: the model is a {type(model).__name__}. {_CHIP_REMEDY if is_of_chip_layers else _REMEDY}"
        )
    return _of_loaded(model)
