"""An export for one build of tflite-micro is not the model on another, even if no input at hand shows it."""

from bittrue.files import listing
from bittrue.graph import in_onnx
from bittrue.graph.model import Model
from bittrue.simulator.builds.equivalence import compute_alike
from bittrue.simulator.compare.results import Check
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile


def check_device(check: Check, model: Model, file: FileRunner) -> None:
    """For a standard int8 model. A file for another device passes only if its layers are proven to be the same."""
    if not isinstance(file, OnnxFile) or file.properties.get("device", model.target.name) == model.target.name:
        return
    exported_for = f"It was exported for the device {file.properties['device']}, and not for {model.target.name}"
    remedy = f"Export it again with --device {model.target.name}."
    if "graph" not in file.properties or in_onnx.is_edited(file.model):
        check.unchecked.append(f"{exported_for}. {remedy}")
        return
    graph, _ = in_onnx.extract(file.model)
    in_file = {layer.name: layer for layer in graph.layers}
    differing = [
        layer.name
        for layer in model.graph.layers
        if layer.name not in in_file or not compute_alike(layer, in_file[layer.name])
    ]
    if differing:
        check.faults.append(f"{exported_for}, which computes {listing(differing)} otherwise. {remedy}")
