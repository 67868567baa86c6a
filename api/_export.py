"""`bittrue.export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.exporter.modes import Options, mode_for
from bittrue.files import PathLike, write_file
from bittrue.files.output_kinds import EXPORT
from bittrue.files.outputs import Overwrite
from bittrue.graph.model import Model
from bittrue.simulator.compare import verified
from bittrue.simulator.inspection.chip import warn_unless_it_fits
from bittrue.simulator.loading.objects import AnyModel, as_model, example_for
from bittrue.simulator.reference import with_reference


@dataclass(frozen=True)
class Export:
    path: Path
    mode: str
    exactness: str  # "exact", "inexact", or "unproven" where glue of unknown meaning matched on every input tried
    compared: int  # values that were found equal to simulate mode's
    size: int  # in bytes

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path), "exact": self.exactness == "exact"}


def _file_of(model: AnyModel) -> str | None:
    """The exported or int8 file that the model was loaded from."""
    return model.file.name if isinstance(model, Model) and model.file is not None else None


def export(
    model: AnyModel,
    example: Any,
    path: PathLike,
    mode: str | None = None,
    *,
    simplify: bool = True,
    remove_clamp: bool = False,
    channels_last: bool = False,
    force: bool = False,
) -> Export:
    """Write the model in mode "full", "simplified", "integer" or "tflite", having checked it against simulate mode.

    The default is "tflite" for a path that ends in .tflite, and "full" for any other.
    `simplify` lets onnxsim tidy the file. `remove_clamp` drops the saturation from a "simplified" one.
    `channels_last` gives the inputs and outputs of a "tflite" one the axis order that its layers use.
    Only an earlier export is replaced, unless `force` is set.
    """
    options = Options(simplify, remove_clamp, channels_last)
    mode = mode_for(Path(path), mode, options)
    Overwrite(force).protecting(_file_of(model)).require_file(path, EXPORT)
    batch = example_for(model, example)
    opened = as_model(model, batch)
    file = verified.build(with_reference(opened), batch, mode, options)
    warn_unless_it_fits(opened)
    write_file(path, file.content)
    return Export(Path(path), mode, file.exactness, file.compared, len(file.content))
