"""Export a model to a file. The file is built and compared with the model in memory, and only then written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.exporter.modes import Options, mode_for
from bittrue.files import PathLike, write_file
from bittrue.files.output_kinds import EXPORT
from bittrue.files.outputs import Overwrite
from bittrue.graph.model import Model, settled
from bittrue.simulator.compare import verified
from bittrue.simulator.inspection.chip import warn_unless_it_fits
from bittrue.simulator.loading.objects import AnyModel, as_model, example_for
from bittrue.simulator.reference import with_reference


@dataclass(frozen=True)
class Export:
    path: Path
    mode: str
    exactness: str  # "exact", "inexact", or "unproven" where glue of unknown meaning matched on every input tried
    compared: int  # values that were found equal to the reference's
    size: int  # in bytes

    def summary(self, reference: str) -> str:
        """`reference` is the model's `reference_name`."""
        verdicts = {
            "exact": f"exact, and equal to {reference} on {self.compared:,} values",
            "unproven": f"equal to {reference} on {self.compared:,} values, but unproven for other inputs",
            "inexact": "inexact, as it leaves out the device's rounding",
        }
        return f"mode {self.mode}, {self.size:,} bytes: {verdicts[self.exactness]}"

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path), "exact": self.exactness == "exact"}


def _file_of(model: AnyModel) -> str | None:
    """The exported or int8 file that the model was loaded from."""
    model = settled(model)
    return model.file.name if isinstance(model, Model) and model.file is not None else None


def export(model: AnyModel, example: Any, path: PathLike, mode: str | None, options: Options, force: bool) -> Export:
    """Without a `mode`, the path's suffix chooses one."""
    mode = mode_for(Path(path), mode, options)
    Overwrite(force).protecting(_file_of(model)).require_file(path, EXPORT)
    batch = example_for(model, example)
    opened = as_model(model, batch)
    file = verified.build(with_reference(opened), batch, mode, options)
    warn_unless_it_fits(opened)
    write_file(path, file.content)
    return Export(Path(path), mode, file.exactness, file.compared, len(file.content))
