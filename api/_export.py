"""`bittrue.export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bittrue.importer import values
from bittrue.importer.files import PathLike, write_file
from bittrue.layers.capture import capture
from bittrue.simulator import verified


@dataclass(frozen=True)
class Export:
    path: Path
    mode: str
    exactness: str  # "exact", "inexact", or "unproven" where glue of unknown meaning matched on every input tried
    compared: int  # values that were found equal to simulate mode's
    size: int  # in bytes

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path), "exact": self.exactness == "exact"}


def export(
    model: nn.Module,
    example: Any,
    path: PathLike,
    mode: str | None = None,
    *,
    simplify: bool = True,
    remove_clamp: bool = False,
) -> Export:
    """Write the model in mode "full" (the default), "simplified" or "integer", having checked it against simulate mode.

    `simplify` lets onnxsim tidy the file. `remove_clamp` drops the saturation from a "simplified" one.
    """
    mode = (mode or "full").lower()
    batch = values.as_example(example)
    file = verified.build(
        capture(model, values.shapes_of(batch)), batch, mode, verified.Options(simplify, remove_clamp)
    )
    write_file(path, file.content)
    return Export(Path(path), mode, file.exactness, file.compared, len(file.content))
