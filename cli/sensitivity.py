"""`compare --float`."""

from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from bittrue.cli import output as out
from bittrue.cli.options import ModelOptions
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.files.labels import Labels
    from bittrue.simulator.analysis.metrics import Scoring
    from bittrue.simulator.analysis.sensitivity import Sensitivity
    from bittrue.simulator.loading.model_with_data import ModelWithData

_TITLE = "Signal to quantization noise, worst first. 'Alone' is a layer's output on the float model's input."


def measure(
    model: ModelOptions, opened: "ModelWithData", checkpoint: Path, labels: "Labels | None", scoring: "Scoring"
) -> "Sensitivity":
    if not opened.model.target.has_simulate_mode:
        raise InputError(
            "compare --float shows each layer's noise only for a MAX7800x model. To score a float model beside this "
            "one, use bittrue evaluate --float."
        )
    from bittrue.simulator.analysis.sensitivity import sensitivity_on_files  # these need torch
    from bittrue.simulator.loading.trained_module import load_trained

    inputs = opened.require_inputs()
    trained = load_trained(model.source(), checkpoint, opened.model)
    return sensitivity_on_files(trained, inputs, labels, scoring, opened.coding)


def show(result: "Sensitivity") -> None:
    from bittrue.simulator.analysis.metrics import as_text

    name_heading, *number_headings = result.headings()
    out.say(f"\n{_TITLE}")
    out.table([name_heading, *(f">{heading}" for heading in number_headings)], result.rows())
    metric = result.main_metric
    if metric is not None and result.float_metrics is not None:
        score = as_text(metric, result.float_metrics[metric])
        out.say(f"The float model has {metric} {score}. 'Lost' is with that layer alone quantized.")


def figures(result: "Sensitivity") -> list[Element]:
    """The section of the HTML report."""
    from bittrue.simulator.analysis.sensitivity import HEADINGS
    from bittrue.simulator.reports import html, plots

    ratios = {layer.name: (layer.weight_sqnr, layer.output_sqnr, layer.isolated_sqnr) for layer in result.layers}
    heading = plots.tag("h2", "Where accuracy is lost")
    return [heading, plots.bars(_TITLE, HEADINGS[1:4], ratios), html.table(result.headings(), result.rows())]
