"""Open a model together with the input files that a command names.

The two depend on each other: the files give a model file or a description its input shape, and the model then decides
how the files are read.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bittrue.files import BittrueError, InputError, PathLike
from bittrue.files.forms import Rows
from bittrue.files.labels import Labels
from bittrue.files.samples import Belief, InputFiles, Shapes, parse_shape, shapes_for
from bittrue.files.values import Batch, spread
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model
from bittrue.graph.stream import require_one_input
from bittrue.importer.data.class_names import read_classes
from bittrue.importer.data.reader import Data, read_data, read_labels
from bittrue.importer.source import Source, kind_of
from bittrue.simulator import probes
from bittrue.simulator.analysis import encoded_or_real, input_shapes, unscaled_readings
from bittrue.simulator.analysis.model_inputs import ModelInputs, Progress, without_progress
from bittrue.simulator.loading.converted import find_coding, fitted_coding
from bittrue.simulator.loading.provided_modules import provided
from bittrue.simulator.loading.sources import open_source, require_weights


@dataclass(frozen=True)
class DataOptions:
    """The options that say what a model's inputs look like."""

    sample: Sequence[Path] = ()
    input_shape: Sequence[str] = ()
    input_range: str | None = None
    layout: str = "chw"

    def read(self, paths: Sequence[Path] | None, model: PathLike) -> tuple[InputFiles | None, list[Data]]:
        """The inputs at `paths`, or None, and what each path holds. A generated `sampledata.h` is read too."""
        if not paths:
            return None, []
        if len(paths) == 1 and paths[0].suffix.lower() == ".h":
            from bittrue.simulator.loading.firmware_sample import firmware_sample  # this needs yaml

            return firmware_sample(paths[0], model, self.input_shape), []
        found = [read_data(path, provided) for path in paths]
        arrays = [array for data in found for array in data.inputs]
        named = shapes_for([parse_shape(text) for text in self.input_shape]) if self.input_shape else []
        return InputFiles(arrays, self.input_range, self.layout, named), found

    def files(self, paths: Sequence[Path] | None, model: PathLike) -> InputFiles | None:
        files, _ = self.read(paths, model)
        return files

    def possible_shapes(self, model: PathLike, inputs: InputFiles | None = None) -> tuple[list[Shapes], Belief]:
        """The shapes that the model's inputs may have, the likeliest first."""
        coding = find_coding(model)
        sample = _with_known_shapes(self.files(self.sample, model), inputs, coding)
        inputs = _with_known_shapes(inputs, sample, coding)
        return input_shapes.possible_shapes(self.input_shape, inputs, sample, coding)


def _expecting_real_shapes(files: InputFiles, coding: Coding | None) -> InputFiles:
    return files if coding is None or coding.shapes is None else files.expecting([coding.shapes])


def _with_known_shapes(files: InputFiles | None, other: InputFiles | None, coding: Coding | None) -> InputFiles | None:
    """A table, an image or a sound takes its shape from a converted model's float model, or from the `other` data."""
    if files is None:
        return None
    files = _expecting_real_shapes(files, coding)
    if other is None or any(isinstance(array.form, Rows) for array in other.arrays):
        return files
    return files.expecting(other.possible_shapes())


@dataclass(frozen=True)
class ModelWithData:
    """A loaded model, and the data that it is to run on."""

    model: Model
    inputs: ModelInputs | None  # --inputs, or else --sample
    has_inputs: bool  # False if there is only a sample, or no data at all
    coding: Coding | None  # a converted model's `encode` and `decode`. It is set even if the data is encoded already
    progress: Progress = without_progress
    found: Sequence[Data] = ()  # at the paths of --inputs

    def require_inputs(self) -> ModelInputs:
        if self.inputs is None:
            raise InputError("there is no input to run on. Give --inputs X.npy or --sample X.npy.")
        return self.inputs

    def labels(self, path: PathLike | None, classes: str | None = None) -> Labels:
        """Those at `path`, or else those that came with the inputs. `classes` is the text of --classes."""
        stated = None if classes is None else read_classes(classes)
        return read_labels(path, self.found, self.require_inputs().count, provided, stated)

    def example(self, rows: int = 16) -> Batch | None:
        """The first inputs, if there are any."""
        return None if self.inputs is None else next(self.inputs.batches(rows))

    def selection(self, count: int) -> Batch | None:
        """Up to `count` inputs from all over the data. A sequence must stay unbroken, and gives its first."""
        if self.inputs is None or self.model.is_sequence:
            return self.example(count)
        total = self.inputs.count
        return spread(self.progress(self.inputs.batches(), total, "Reading"), total, count)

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


@contextmanager
def explaining_shape(files: InputFiles | None) -> Iterator[None]:
    """If a model does not open, name the table, image or sound that gave it its input's shape."""
    try:
        yield
    except BittrueError as error:
        array = None if files is None else files.arrays[0]
        if array is not None and array.form is not None:
            error.args = (f"{error}\nThe input's shape came from the data: {array.form.origin(array.shape[1:])}",)
        raise


def _open_shaped(
    source: Source, inputs: InputFiles | None, sample: InputFiles | None, options: DataOptions, coding: Coding | None
) -> Model:
    shapes, belief = input_shapes.possible_shapes(options.input_shape, inputs, sample, coding)
    is_shaped_by_files = not options.input_shape and kind_of(source.model) != "export"
    with explaining_shape((sample or inputs) if is_shaped_by_files else None):
        return open_source(source, shapes, belief)


def open_for_shape(source: Source, input_paths: Sequence[Path] | None, options: DataOptions) -> Model:
    """For a command that runs nothing. The data only gives the input's shape, and the model needs no weights."""
    coding = find_coding(source.model)
    inputs = options.files(input_paths, source.model)
    sample = _with_known_shapes(options.files(options.sample, source.model), inputs, coding)
    return _open_shaped(source, _with_known_shapes(inputs, sample, coding), sample, options, coding)


def _read_for(model: Model, files: InputFiles, coding: Coding | None, is_decoded: bool) -> ModelInputs:
    files = files.expecting([model.input_shapes])
    unscaled_readings.require_stated_range(model, files)
    inputs = encoded_or_real.read_for(model, files, coding, is_decoded)
    unscaled_readings.require_within_range(inputs)
    return inputs


def with_data_at(
    path: PathLike, model: Model, coding: Coding | None, input_range: str | None, is_decoded: bool
) -> ModelWithData:
    """For a caller in Python, whose model is open already. The path is read as that of --inputs is."""
    found = read_data(path, provided)
    files = _expecting_real_shapes(InputFiles(found.inputs, input_range), coding)
    data = _read_for(model, files, coding, is_decoded)
    require_one_input(model, data.count)
    return ModelWithData(model, data, has_inputs=True, coding=coding, found=[found])


def open_with_data(
    source: Source,
    input_paths: Sequence[Path] | None,
    options: DataOptions,
    is_decoded: bool = False,
    progress: Progress = without_progress,
) -> ModelWithData:
    """`is_decoded` says that the command decodes a converted model's outputs if the data is real."""
    require_weights(source)
    if source.folder is not None and not (input_paths or options.sample or options.input_shape):
        options = DataOptions(sample=source.folder.samples)
    inputs, found = options.read(input_paths, source.model)
    coding = find_coding(source.model)
    sample = _with_known_shapes(options.files(options.sample, source.model), inputs, coding)
    inputs = _with_known_shapes(inputs, sample, coding)
    given = [files for files in (inputs, sample) if files is not None]
    model = _open_shaped(source, inputs, sample, options, coding)
    coding = fitted_coding(coding, model)

    if not given:
        return ModelWithData(model, inputs=None, has_inputs=False, coding=coding, progress=progress)
    if not options.input_shape and model.file is None:  # the shape comes from these files alone
        _require_channel_axis(model, given)
    data = _read_for(model, given[0], coding, is_decoded)
    if inputs is not None:
        require_one_input(model, data.count)
    opened = ModelWithData(model, data, has_inputs=inputs is not None, coding=coding, progress=progress, found=found)
    opened.example()  # so that bad inputs are reported before any slow work
    return opened
