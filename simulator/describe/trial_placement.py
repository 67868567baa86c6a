"""A planned description, read back and put through the placement check. No torch."""

from collections.abc import Mapping
from pathlib import Path

from bittrue.exporter.description import planner
from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.weights import CheckpointWeights
from bittrue.files import muted
from bittrue.files.values import Shape
from bittrue.files.yaml_file import parse_yaml
from bittrue.graph.model import Model
from bittrue.importer.description import loading
from bittrue.importer.description.lowering import Lowering
from bittrue.importer.description.weight_sources import Parameters, WeightSource
from bittrue.layers.setting import Setting
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.description_file import as_description
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.placement.check import Placement, check, every_fault

DESCRIPTION = Path("network.yaml")


class _Given(WeightSource):
    is_blank = False

    def __init__(self, description: Description, planned: planner.Planned) -> None:
        super().__init__(description)
        self._weights: Mapping[str, CheckpointWeights] = planned.weights
        self._scales = planned.final_scales

    def take(self, layer: Layer, channels: int, kernel: Shape) -> Parameters:
        x = self._weights[layer.label]
        return Parameters(layer.label, x.weight, x.bias, x.bits, x.output_shift, self._scales.get(layer.label, 0))


def parsed(text: str) -> Description:
    return as_description(parse_yaml(text.encode(), DESCRIPTION, "description"), DESCRIPTION)


def placed(model: Model, shares_weights: bool = True) -> tuple[planner.Planned, Placement]:
    """Raises `NoFitError` unless the result passes."""
    planned, setting = planner.plan(model, shares_weights), Setting(device_of(model), True, model.round_avg, False)
    lowered = Lowering(_Given(parsed(planned.text("network")), planned), planned.input_shape, setting)
    for misfit in lowered.misfits:
        raise NoFitError(misfit.layer.label, misfit.cause, misfit.remedy)
    with muted():
        described = loading.described(lowered, (), model.round_avg)
    for fault in every_fault(described, search=False):
        raise NoFitError(fault.layer.label, fault.cause, fault.remedy or "Please report this.")
    return planned, check(described)
