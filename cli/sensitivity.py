"""`compare --float`."""

from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from bittrue.cli import output as out
from bittrue.cli.options import ModelOptions, parse_arguments
from bittrue.files import InputError

if TYPE_CHECKING:
    from bittrue.files.labels import Labels
    from bittrue.simulator.analysis.metrics import Scoring
    from bittrue.simulator.analysis.sensitivity import Sensitivity
    from bittrue.simulator.loading.model_with_data import ModelWithData

_TITLE = "Signal to quantization noise, worst first. 'Alone' is a layer's output on the float model's input."


def measure(
    model: ModelOptions,
    opened: "ModelWithData",
    weights: Path,
    float_model: str | None,
    labels: "Labels | None",
    scoring: "Scoring",
) -> "Sensitivity":
    """`weights` is the value of --float, and `float_model` that of --float-model."""
    from bittrue.conversion.named_float_model import named_float_module  # these need torch
    from bittrue.simulator.analysis import int8_sensitivity, sensitivity
    from bittrue.simulator.loading.trained_module import load_trained

    inputs = opened.require_inputs()
    if not opened.model.target.has_simulate_mode:
        with named_float_module(weights, float_model, parse_arguments(model.arg)) as module:
            return int8_sensitivity.sensitivity_on_files(module, inputs, labels, scoring, opened.coding)
    if float_model:
        raise InputError(
            "--float-model is for a TFLite or quantized ONNX model. For a MAX7800x, give only the trained checkpoint "
            "of its own model file as --float."
        )
    trained = load_trained(model.source(), weights, opened.model)
    return sensitivity.sensitivity_on_files(trained, inputs, labels, scoring, opened.coding)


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
