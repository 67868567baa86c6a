"""`compare --float`."""

from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from bittrue.cli import output as out
from bittrue.cli.options import ModelOptions, Subject

if TYPE_CHECKING:
    from bittrue.simulator.analysis.sensitivity import Sensitivity

_TITLE = "Signal to quantization noise, worst first. 'Alone' is a layer's output on the float model's input."


def measure(model: ModelOptions, subject: Subject, checkpoint: Path) -> "Sensitivity":
    from bittrue._load import load_module
    from bittrue.layers.capture.captured import with_module
    from bittrue.simulator.analysis.sensitivity import sensitivity

    shapes = subject.model.input_shapes
    trained, _ = load_module(model.source(simulate=False, checkpoint=checkpoint), [shapes])
    return sensitivity(trained, with_module(subject.model).module, map(list, subject.require_files().batches(shapes)))


def show(result: "Sensitivity") -> None:
    from bittrue.simulator.analysis.sensitivity import HEADINGS

    out.say(f"\n{_TITLE}")
    out.table([HEADINGS[0], *(f">{heading}" for heading in HEADINGS[1:])], result.rows())


def figures(result: "Sensitivity") -> list[Element]:
    from bittrue.simulator.analysis.sensitivity import HEADINGS
    from bittrue.simulator.reports import html, plots

    ratios = {x.name: (x.weight_sqnr, x.output_sqnr, x.isolated_sqnr) for x in result.layers}
    heading = plots.tag("h2", "Where accuracy is lost")
    return [heading, plots.bars(_TITLE, HEADINGS[1:4], ratios), html.table(HEADINGS, result.rows())]
