"""`bittrue.load`, and the one way from what a user gives to a model. Only code and checkpoints need torch."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from bittrue.exporter.modes import ENCODED_INPUTS
from bittrue.files import MAX_TEXT_BYTES, InputError, PathLike, existing, listing, muted, samples, values
from bittrue.files.arrays import HeldArray
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.files.values import Shape
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model, require_runnable
from bittrue.graph.ops import Pool
from bittrue.importer.source import Source, kind_of, split_source
from bittrue.importer.tflite.coding import of_tflite
from bittrue.simulator.analysis.metrics import Scoring
from bittrue.simulator.analysis.model_inputs import Origin
from bittrue.simulator.engines import exported
from bittrue.targets.finding import find_target
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.description import read_description
from bittrue.targets.max7800x.firmware.sample_data import read_sample
from bittrue.targets.max7800x.placement.check import warn_of_faults

if TYPE_CHECKING:
    from torch import nn

AnyModel: TypeAlias = "nn.Module | Model"
Possible = Sequence[tuple[Shape, ...]]  # the shapes that the inputs may have, the likeliest first

_WRITTEN_BY_CONVERT = b"Written by bittrue convert"
_DESCRIBED_FROM_CONVERSION = b"Its input is encoded as bittrue convert chose."


def provided() -> dict[str, ModuleType]:
    """What a model file imports."""
    return {name: importlib.import_module(f"bittrue.{name}") for name in ("ai8x", "ai8x_blocks")}


def require_weights(source: Source) -> None:
    if source.checkpoint is None and kind_of(source.model) != "export":
        raise InputError(
            f"{source.model}: no checkpoint is given, and its weights would be random. Add -c FILE (checkpoint= in "
            "Python)."
        )


def _open_export(source: Source, named: Possible) -> Model:
    path, factory = split_source(source.model)
    if source.checkpoint is not None or source.args or factory:
        raise InputError(
            f"{path}: holds its own weights and has no factory. Give it without a checkpoint or arguments."
        )
    model = exported.open_model(path, source.device)
    if source.device is not None and (wanted := find_target(source.device).name) != model.target.name:
        raise InputError(f"{path}: was exported for the {model.target.name}, not the {wanted}. Leave the device out.")
    truncates = model.has_graph and any(isinstance(x.op, Pool) and x.op.kind == "avg" for x in model.graph.nodes)
    if source.round_avg and not model.round_avg and (truncates or not model.has_graph):
        raise InputError(f"{path}: its averages are as it was exported. Leave out avg-pool-rounding, or export again.")
    if named and model.input_shapes not in named:
        raise InputError(f"{path}: takes inputs of shape {listing(model.input_shapes)}, not {listing(named[0])}.")
    return model


def _known(possible: Possible) -> Possible:
    if not possible:
        raise InputError("the input's shape is not known. Give --sample X.npy, or --input-shape such as 3,32,32.")
    return possible


def load_module(
    source: Source, possible: Possible, belief: samples.Belief = "likely"
) -> "tuple[nn.Module, tuple[Shape, ...]]":
    from bittrue.importer.model_file import model_loader

    if kind_of(source.model) != "code":
        raise InputError(f"{source.model}: does not tell how it was trained. Name the .py file.")
    return model_loader.load(source, _known(possible), provided(), belief)


def open_source(source: Source, possible: Possible, belief: samples.Belief = "likely") -> Model:
    """With `enforce_limits` off, it is only to be inspected, and may be too large to run."""
    if (kind := kind_of(source.model)) != "description" and source.no_bias:
        raise InputError(f"{source.model}: --no-bias counts the layers of a description. Leave it out, or name one.")
    if kind == "export":
        model = _open_export(source, possible if belief == "named" else ())
    elif kind == "description":
        from bittrue.importer.description import loading

        model = loading.load(source, _known(possible), belief)
    else:
        from bittrue.layers.capture.captured import capture

        model = capture(*load_module(source, possible, belief), to_run=source.enforce_limits)
    if is_converted(source.model):
        model = replace(model, is_converted=True)
    if source.enforce_limits and model.has_graph and kind != "code":
        require_runnable(model.input_shapes, (node.value.shape for node in model.graph.nodes))
        if isinstance(model, Described) and source.checks_placement:
            warn_of_faults(model)
    if not source.sequence:
        return model
    if not (model.has_graph and model.graph.states):
        raise InputError(f"{source.model}: has no rolling buffer to carry along. Leave out --sequence.")
    return model.as_sequence(
        f"{source.model}: as a sequence, it can only be run or evaluated. Load it without that for one inference."
    )


def _opening(model: PathLike) -> bytes:
    """Where a model file or a description says who wrote it."""
    return existing(split_source(model)[0], "model", MAX_TEXT_BYTES).read_bytes()[:500]


def is_converted(model: PathLike) -> bool:
    """Whether `convert` wrote the file, or the model that it was exported or described from."""
    if kind_of(model) == "export":
        content = existing(split_source(model)[0], "model").read_bytes()
        return CONVERSION_ENTRY.encode() in content or ENCODED_INPUTS.encode() in content
    opening = _opening(model)
    return _WRITTEN_BY_CONVERT in opening or _DESCRIBED_FROM_CONVERSION in opening


def stored_coding(model: PathLike) -> Coding | None:
    """The `encode` and `decode` of a file that `convert` wrote. Any other has none."""
    if kind_of(model) != "code":
        return of_tflite(model) if Path(model).suffix.lower() == ".tflite" else None
    from bittrue.importer.model_file import functions

    found = functions.of_conversion(split_source(model)[0], provided())
    return Coding(*found) if found else None


def origin_of(model: PathLike) -> Origin | None:
    """What there is for reading the float model's data. None for a model that does not come from a conversion."""
    path = split_source(model)[0]
    if not path.is_file() or not is_converted(model):  # a missing file is reported when it is opened
        return None
    if kind_of(model) == "export":
        return Origin(stored_coding(model))
    written_samples = [*path.parent.glob("sample*.npy"), path.parent / "generator_sample.npy"]
    if kind_of(model) == "code":
        return Origin(stored_coding(model), written_samples)
    model_file = path.parent / "model.py"
    if not all(file.is_file() and _WRITTEN_BY_CONVERT in _opening(file) for file in (path, model_file)):
        return Origin(None, written_samples)
    from bittrue.importer.model_file.stored_functions import StoredFunctions

    functions = StoredFunctions(model_file)
    return Origin(Coding(functions.encode, functions.decode), written_samples)


@contextmanager
def open_scoring(
    metric: Any, ignore_label: int | None, unfold: int, threshold: float | None = None
) -> Iterator[Scoring]:
    """A metric's file has its neighbours importable for as long as it is used."""
    if not (isinstance(metric, str) and split_source(metric)[0].suffix.lower() == ".py"):
        yield Scoring(metric, ignore_label, unfold, threshold)
        return
    from bittrue.importer.model_file import functions

    with functions.metric(metric, provided()) as own:
        yield Scoring(own, ignore_label, unfold, threshold)


def firmware_sample(path: Path, model: PathLike, shapes: Sequence[str]) -> samples.InputFiles:
    """The input in a generated `sampledata.h`."""
    if len(shapes) != 1:
        raise InputError(f"{path}: does not tell its input's shape. Add --input-shape, such as 3,32,32.")
    values.check_size(shape := samples.parse_shape(shapes[0]))
    with muted():
        first = read_description(split_source(model)[0]).layers[0] if kind_of(model) == "description" else None
    x = read_sample(path, shape, first)
    return samples.InputFiles([HeldArray(path, None, x.shape, x.dtype, False, 0, x)], "chip")


def example_for(model: AnyModel, example: Any) -> values.Batch:
    """A model that has its own shapes needs none, and then gets zeros."""
    if not isinstance(model, Model):
        if example is None:
            raise InputError("there is no example, and a module does not tell its inputs' shapes. Give a batch.")
        return values.as_example(example)
    if example is None:
        return values.typed([np.zeros((1, *shape), np.int8) for shape in model.input_shapes], model.input_types)
    checked = example if model.input_types else values.as_example(example)
    return values.as_batch(checked, model.input_shapes, model.input_types)


def as_model(model: AnyModel, example: Any) -> Model:
    shapes = values.shapes_of(example_for(model, example))
    if isinstance(model, Model):
        return model
    from bittrue.layers.capture.captured import capture

    return capture(model, shapes)


def load(
    model: PathLike,
    checkpoint: PathLike | None = None,
    example: Any = None,
    *,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = False,
    no_bias: Sequence[int] = (),
    sequence: bool = False,
) -> Any:
    """A model file (`model.py`, `model.py:factory`) or a description (`network.yaml`), as chip layers in simulate mode.

    A model file is code, and is run. `example` is a batch, of which only the shape matters. `args` go to the
    factory, beside what the example and the checkpoint tell. A trained checkpoint is quantized, with a warning.
    `device` is "MAX78000" by default, unless the checkpoint is one that `convert` made for another. For a
    standard int8 file it is "tflite-micro" by default, or "tflite-micro-2026-10".

    `no_bias` lists the layers of a description that the generator's `--no-bias` does. With `sequence`, a
    description's rolling buffer is carried from each input to the next; only `Simulator` and `evaluate` take that.

    A standard int8 TFLite file, or a file that bittrue exported, needs nothing else. It gives no torch module, but a
    model that `Simulator`, `evaluate`, `export`, `compare` and `golden` take.
    """
    source = Source(model, checkpoint, device, args or {}, avg_pool_rounding, no_bias=tuple(no_bias), sequence=sequence)
    require_weights(source)
    readings = [] if example is None else samples.joint_readings([array.shape for array in values.as_arrays(example)])
    possible, kind = samples.shapes_of(readings, batched_first=True), kind_of(model)
    if kind == "export":
        return open_source(source, possible, "named")
    if not possible:
        raise InputError("the example is missing or has no axes. Give a batch of inputs.")
    if kind == "code" and not (no_bias or sequence):
        return load_module(source, possible)[0]
    if sequence:
        return open_source(source, possible)
    from bittrue.layers.capture.graph_module import as_module

    return as_module(open_source(source, possible))
