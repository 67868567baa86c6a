"""`compare --float`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from bittrue.cli import output as out
from bittrue.cli.options import ModelOptions, Subject, labels_beside

if TYPE_CHECKING:
    from bittrue.simulator.analysis.metrics import Scoring
    from bittrue.simulator.analysis.sensitivity import Sensitivity

_TITLE = "Signal to quantization noise, worst first. 'Alone' is a layer's output on the float model's input."


def measure(
    model: ModelOptions, subject: Subject, checkpoint: Path, labels: Path | None, scoring: "Scoring"
) -> "Sensitivity":
    from bittrue.layers.capture.captured import with_module
    from bittrue.simulator.analysis.sensitivity import sensitivity
    from bittrue.simulator.loading.sources import load_module

    inputs = subject.require_inputs()
    trained, _ = load_module(model.source(simulate=False, checkpoint=checkpoint), [subject.model.input_shapes])
    answers = labels_beside(labels, inputs, not scoring.is_built_in) if labels else itertools.repeat(None)
    batches = zip(map(list, inputs.batches()), answers)
    return sensitivity(trained, with_module(subject.model).module, batches, scoring if labels else None)


def show(result: "Sensitivity") -> None:
    from bittrue.simulator.analysis.metrics import as_text

    first, *numbers = result.headings()
    out.say(f"\n{_TITLE}")
    out.table([first, *(f">{heading}" for heading in numbers)], result.rows())
    for name, value in list((result.float_metrics or {}).items())[:1]:
        out.say(f"The float model has {name} {as_text(name, value)}. 'Lost' is with that layer alone quantized.")


def figures(result: "Sensitivity") -> list[Element]:
    from bittrue.simulator.analysis.sensitivity import HEADINGS
    from bittrue.simulator.reports import html, plots

    ratios = {x.name: (x.weight_sqnr, x.output_sqnr, x.isolated_sqnr) for x in result.layers}
    heading = plots.tag("h2", "Where accuracy is lost")
    return [heading, plots.bars(_TITLE, HEADINGS[1:4], ratios), html.table(result.headings(), result.rows())]
