"""The part of an inspection that only a model for ONNX Runtime has."""

from bittrue.graph.model import Model
from bittrue.simulator.builds.hazard import Hazard
from bittrue.simulator.builds.onnx_runtime.hazards import hazards_in_file
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile

_AS_INT8 = "The file's uint8 activations are listed as int8, with their values and zero points 128 less."


def hazards_and_notes(model: Model) -> tuple[list[Hazard], list[str]]:
    notes = []
    if model.tail is not None:
        notes.append(f"Not covered: {model.tail}, in floating point after the last layer. Its last bits can differ.")
    if not isinstance(model.file, QuantizedOnnxFile):  # an exact export
        return [], notes
    if any(layer.dtype == "uint8" for layer in model.file.read.layers.values()):
        notes.append(_AS_INT8)
    return hazards_in_file(model.file), notes
