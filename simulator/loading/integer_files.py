"""An ONNX or TFLite file as a model: an importer reads its graph, and this module attaches the file's runtime.

A standard int8 file, a quantized ONNX file and an unedited exact ONNX export give a graph. Any other file that bittrue
exported gives a model without one, which can only be run as it is.
"""

from collections.abc import Sequence
from dataclasses import replace

from bittrue.files import PathLike
from bittrue.files.values import Shape
from bittrue.graph.model import Model
from bittrue.importer.source import names_tflite, tflite_content
from bittrue.importer.tflite.standard_int8 import read_standard_int8
from bittrue.simulator.engines.litert.session import MICRO
from bittrue.simulator.engines.litert.standard_file import StandardFile

ON_ITS_RUNTIME = ", on tflite-micro"  # follows the path in the name of a standard int8 model's file


def standard_model(content: bytes, path: PathLike, device: str | int | None = None) -> Model | None:
    """A standard int8 file, with tflite-micro as its runtime. None for a TFLite file that was exported for a chip."""
    model = read_standard_int8(content, path, device)
    if model is None:
        return None
    return replace(model, file=StandardFile(content, f"{path}{ON_ITS_RUNTIME}", model, MICRO))


def open_model(path: PathLike, device: str | int | None = None, candidates: Sequence[tuple[Shape, ...]] = ()) -> Model:
    """`device` chooses how a standard int8 file is computed. Any other file settles its own device.

    `candidates` are shapes for the inputs of a quantized ONNX file that leaves some of their sizes open.
    """
    if names_tflite(path):
        model = standard_model(tflite_content(path), path, device)
        if model is not None:
            return model
    from bittrue.simulator.loading.exports_and_onnx import open_export_or_onnx  # this needs onnx and ONNX Runtime

    return open_export_or_onnx(path, candidates)
