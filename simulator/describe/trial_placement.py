"""Plan a placement for a model, and prove it by the way that any user's description takes. No torch.

The planner's description is written as text, parsed again and put through the placement check. That check shares no
code with the planner, so a mistake in the plan shows as a fault here.
"""

from pathlib import Path

from bittrue.exporter.description import planner
from bittrue.exporter.description.errors import NoFitError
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


class _PlannedWeights(WeightSource):
    """Gives each layer the weights that the planner chose for it, so that no checkpoint has to be written."""

    is_blank = False

    def __init__(self, description: Description, planned: planner.Planned) -> None:
        super().__init__(description)
        self._planned = planned

    def take(self, layer: Layer, channels: int, kernel: Shape) -> Parameters:
        weights = self._planned.weights[layer.label]
        final_scale = self._planned.final_scales.get(layer.label, 0)
        return Parameters(layer.label, weights.weight, weights.bias, weights.bits, weights.output_shift, final_scale)


def parsed(text: str) -> Description:
    """A description from its text, as if that were the file network.yaml."""
    return as_description(parse_yaml(text.encode(), DESCRIPTION, "description"), DESCRIPTION)


def placed(model: Model, shares_weights: bool = True) -> tuple[planner.Planned, Placement]:
    """The plan and its checked placement. Raises `NoFitError` for the first fault that planning or checking finds."""
    planned = planner.plan(model, shares_weights)
    description = parsed(planned.text("network"))
    setting = Setting(device_of(model), simulate=True, round_avg=model.round_avg, enforce_limits=False)
    lowered = Lowering(_PlannedWeights(description, planned), planned.input_shape, setting)
    if lowered.misfits:
        misfit = lowered.misfits[0]
        raise NoFitError(misfit.layer.label, misfit.cause, misfit.remedy)
    with muted():
        described = loading.described(lowered, (), model.round_avg)
    faults = every_fault(described, search=False)
    if faults:
        fault = faults[0]
        raise NoFitError(fault.layer.label, fault.cause, fault.remedy or "Please report this.")
    return planned, check(described)
