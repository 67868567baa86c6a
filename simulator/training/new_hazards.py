"""A last check of a trained model. The rounding keeps clear of the known hazards, but some depend on every weight."""

from bittrue.files import listing, warn
from bittrue.graph.model import Model
from bittrue.simulator.builds.hazard import Hazard
from bittrue.simulator.builds.hazards import hazards_of
from bittrue.simulator.builds.onnx_runtime.hazards import hazards_in_file
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile


def _hazards(model: Model) -> list[Hazard]:
    return hazards_in_file(model.file) if isinstance(model.file, QuantizedOnnxFile) else hazards_of(model) or []


def warn_of_new_hazards(original: Model, trained: Model) -> None:
    found = _hazards(trained)
    known = {(hazard.layer, hazard.where) for hazard in _hazards(original)} if found else set()
    for hazard in found:
        if (hazard.layer, hazard.where) not in known:
            warn(
                f"{hazard.layer}: training has given it a hazard. On {listing(hazard.where)}, {hazard.cause}. "
                f"{hazard.remedy}"
            )
