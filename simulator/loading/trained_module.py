"""Open a model file with its trained checkpoint: to quantize it, or to compare it with the quantized model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bittrue.files import muted
from bittrue.files.values import Batch
from bittrue.graph.model import Model
from bittrue.importer.source import Source, kind_of
from bittrue.simulator.analysis.model_inputs import Progress
from bittrue.simulator.loading.converted import find_coding
from bittrue.simulator.loading.model_with_data import DataOptions, explaining_shape, open_with_data
from bittrue.simulator.loading.sources import load_module

if TYPE_CHECKING:
    from torch import nn


def load_trained(source: Source, checkpoint: Path, quantized: Model) -> "nn.Module":
    """The float module, in training mode's numbers. `quantized` was opened from `source`."""
    module, _ = load_module(replace(source, simulate=False, checkpoint=checkpoint), [quantized.input_shapes])
    return module


def load_with_calibration(
    source: Source, checkpoint: Path, calibration: Sequence[Path] | None, options: DataOptions, progress: Progress
) -> "tuple[nn.Module, Iterator[Batch] | None]":
    """The float module, and any calibration data as the chip's integers."""
    source = replace(source, checkpoint=checkpoint)
    if calibration and kind_of(source.model) == "code" and find_coding(source.model) is not None:
        # A converted model's data is read as in every other command, which takes the quantized model.
        with muted():  # or it would warn that the checkpoint is still to be quantized
            inputs = open_with_data(source, calibration, options).require_inputs()
        module = load_trained(source, checkpoint, inputs.model)
        return module, progress(inputs.batches(), inputs.count, "Calibrating")

    files = options.files(calibration, source.model)
    if files is not None:
        files = files.for_calibration()
    candidates, belief = options.possible_shapes(source.model, files)
    with explaining_shape(None if options.input_shape or options.sample else files):
        module, shapes = load_module(replace(source, simulate=False), candidates, belief)
    if files is None:
        return module, None
    return module, progress(files.batches(shapes), files.count(shapes), "Calibrating")
