"""`bittrue.export`."""

from typing import Any

from bittrue.exporter.modes import Options
from bittrue.files import PathLike
from bittrue.simulator import exporting
from bittrue.simulator.exporting import Export
from bittrue.simulator.loading.file_or_object import loaded
from bittrue.simulator.loading.objects import AnyModel


def export(
    model: "AnyModel | PathLike",
    example: Any,
    path: PathLike,
    mode: str | None = None,
    *,
    simplify: bool = True,
    remove_clamp: bool = False,
    channels_last: bool = False,
    force: bool = False,
) -> Export:
    """Write the model in mode "full", "simplified", "integer" or "tflite", having checked the file against it.

    The default is "tflite" for a path that ends in .tflite, and "full" for any other.
    `simplify` lets onnxsim tidy the file. `remove_clamp` drops the saturation from a "simplified" one.
    `channels_last` gives the inputs and outputs of a "tflite" one the axis order that its layers use.
    Only an earlier export is replaced, unless `force` is set.
    """
    options = Options(simplify, remove_clamp, channels_last)
    return exporting.export(loaded(model, example), example, path, mode, options, force)
