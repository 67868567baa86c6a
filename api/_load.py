"""`bittrue.load`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from bittrue import ai8x, ai8x_blocks
from bittrue.files import samples, values
from bittrue.files.errors import InputError
from bittrue.files.paths import PathLike
from bittrue.importer.model_file import model_loader
from bittrue.layers.setting import Setting

PROVIDED = {"ai8x": ai8x, "ai8x_blocks": ai8x_blocks}  # what a model file imports


def load_source(
    source: model_loader.Source, possible: Sequence[model_loader.Shapes], belief: model_loader.Belief = "likely"
) -> model_loader.Loaded:
    return model_loader.load(source, possible, PROVIDED, belief)


def named(
    model: PathLike,
    checkpoint: PathLike | None,
    device: str | int | None,
    args: Mapping[str, Any] | None,
    rounding: bool,
) -> model_loader.Source:
    if checkpoint is None:
        raise InputError(f"{model}: no checkpoint is given, and its weights would be random. Name one.")
    setting = Setting(model_loader.device_for(device, checkpoint), simulate=True, round_avg=rounding)
    return model_loader.Source(model, checkpoint, setting, args or {})


def load(
    model: PathLike,
    checkpoint: PathLike,
    example: Any,
    *,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = False,
) -> nn.Module:
    """A model file (`model.py`, `model.py:factory`) or a description (`network.yaml`), in simulate mode.

    A model file is code, and is run. `example` is a batch, of which only the shape matters. `args` go to the
    factory, beside what the example and the checkpoint tell. A trained checkpoint is quantized, with a warning.
    `device` is "MAX78000" by default, unless the checkpoint is one that `convert` made for another.
    """
    source = named(model, checkpoint, device, args, avg_pool_rounding)
    readings = samples.joint_readings([array.shape for array in values.as_arrays(example)])
    if not readings:
        raise InputError("the example has no axes. Give a batch of inputs.")
    return load_source(source, samples.shapes_of(readings, batched_first=True)).module
