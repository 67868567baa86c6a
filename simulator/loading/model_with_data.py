"""Open a model together with the input files that a command names.

The two depend on each other: the files give a model file or a description its input shape, and the model then decides
how the files are read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bittrue.files import InputError, PathLike
from bittrue.files.samples import Belief, InputFiles, Shapes
from bittrue.files.values import Batch
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model
from bittrue.graph.stream import require_one_input
from bittrue.importer.source import Source
from bittrue.simulator import probes
from bittrue.simulator.analysis import encoded_or_real, input_shapes
from bittrue.simulator.analysis.model_inputs import ModelInputs, Progress, without_progress
from bittrue.simulator.loading.converted import find_coding, fitted_coding
from bittrue.simulator.loading.firmware_sample import firmware_sample
from bittrue.simulator.loading.sources import open_source, require_weights


@dataclass(frozen=True)
class DataOptions:
    """The options that say what a model's inputs look like."""

    sample: Sequence[Path] = ()
    input_shape: Sequence[str] = ()
    input_range: str | None = None
    layout: str = "chw"

    def files(self, paths: Sequence[Path] | None, model: PathLike) -> InputFiles | None:
        """The files at `paths`, which may also be a generated `sampledata.h`. None if there are none."""
        if not paths:
            return None
        if len(paths) == 1 and paths[0].suffix.lower() == ".h":
            return firmware_sample(paths[0], model, self.input_shape)
        return InputFiles(paths, self.input_range, self.layout)

    def possible_shapes(self, model: PathLike, inputs: InputFiles | None = None) -> tuple[list[Shapes], Belief]:
        """The shapes that the model's inputs may have, the likeliest first."""
        sample = self.files(self.sample, model)
        return input_shapes.possible_shapes(self.input_shape, inputs, sample, find_coding(model))


@dataclass(frozen=True)
class ModelWithData:
    """A loaded model, and the data that it is to run on."""

    model: Model
    inputs: ModelInputs | None  # --inputs, or else --sample
    has_inputs: bool  # False if there is only a sample, or no data at all
    coding: Coding | None  # a converted model's `encode` and `decode`. It is set even if the data is encoded already
    progress: Progress = without_progress

    def require_inputs(self) -> ModelInputs:
        if self.inputs is None:
            raise InputError("there is no input to run on. Give --inputs X.npy or --sample X.npy.")
        return self.inputs

    def example(self, rows: int = 16) -> Batch | None:
        """The first inputs, if there are any."""
        return None if self.inputs is None else next(self.inputs.batches(rows))

    def given(self) -> Iterator[Batch]:
        """The user's data, which must be there."""
        yield from self.require_inputs().batches()

    def batches(self) -> Iterator[Batch]:
        """The data to compare on: the user's inputs, or else any sample and the default test inputs."""
        if self.inputs is not None:
            yield from self.progress(self.inputs.batches(), self.inputs.count, "Comparing")
        if not self.has_inputs:
            yield probes.default_inputs(self.model)


def _require_channel_axis(model: Model, given: Sequence[InputFiles]) -> None:
    """Refuse a colour image of shape (H, W, 3) that the model would take for a batch of H grey images.

    It is accepted if another of the files unambiguously has the shape that the model takes.
    """
    errors = [files.colour_image_taken_as_grey(model.input_shapes) for files in given]
    if errors[0] is not None and None not in errors:
        raise errors[0]


def open_with_data(
    source: Source,
    input_paths: Sequence[Path] | None,
    options: DataOptions,
    is_decoded: bool = False,
    progress: Progress = without_progress,
) -> ModelWithData:
    """`is_decoded` says that the command decodes a converted model's outputs if the data is real."""
    require_weights(source)
    inputs = options.files(input_paths, source.model)
    sample = options.files(options.sample, source.model)
    coding = find_coding(source.model)
    shapes, belief = input_shapes.possible_shapes(options.input_shape, inputs, sample, coding)
    model = open_source(source, shapes, belief)
    coding = fitted_coding(coding, model)

    given = [files for files in (inputs, sample) if files is not None]
    if not given:
        return ModelWithData(model, inputs=None, has_inputs=False, coding=coding, progress=progress)
    if not options.input_shape and model.file is None:  # the shape comes from these files alone
        _require_channel_axis(model, given)
    data = encoded_or_real.read_for(model, given[0], coding, is_decoded)
    if inputs is not None:
        require_one_input(model, data.count)
    opened = ModelWithData(model, inputs=data, has_inputs=inputs is not None, coding=coding, progress=progress)
    opened.example()  # so that bad inputs are reported before any slow work
    return opened
