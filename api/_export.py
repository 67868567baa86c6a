"""`bittrue.export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bittrue.files import suffixes, values
from bittrue.files.errors import InputError, choose, listing, warn
from bittrue.files.paths import PathLike, write_file
from bittrue.layers.capture.captured import Captured, capture
from bittrue.simulator.analysis import inspection
from bittrue.simulator.compare import verified
from bittrue.simulator.engines.litert import tflite_file


@dataclass(frozen=True)
class Export:
    path: Path
    mode: str
    exactness: str  # "exact", "inexact", or "unproven" where glue of unknown meaning matched on every input tried
    compared: int  # values that were found equal to simulate mode's
    size: int  # in bytes

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path), "exact": self.exactness == "exact"}


def _mode_for(path: Path, mode: str | None) -> str:
    suffix = path.suffix.lower()
    mode = (mode or ("tflite" if suffix == tflite_file.SUFFIX else "full")).lower()
    choose("mode", mode, verified.MODES)
    proper = tflite_file.SUFFIX if mode == "tflite" else ".onnx"
    if suffix in (".onnx", tflite_file.SUFFIX) and suffix != proper:
        raise InputError(f"{path}: mode '{mode}' writes a {proper} file. Change the suffix or the mode.")
    if kind := suffixes.foreign_kind(path, proper):
        raise InputError(
            f"{path}: is the name of {kind}, and export writes ONNX or TFLite. Name it {path.stem}{proper}."
        )
    return mode


def _warn_unless_it_fits(captured: Captured) -> None:
    if captured.has_graph and (found := inspection.inspect_captured(captured, trained=True)).violations:
        more = listing(dict.fromkeys(x.layer for x in found.violations[1:]))
        warn(
            f"the {captured.device.name} cannot run this network. {found.words(found.violations[0])}"
            + (f" There is more in {more}: bittrue inspect lists it." if more else "")
        )


def export(
    model: nn.Module,
    example: Any,
    path: PathLike,
    mode: str | None = None,
    *,
    simplify: bool = True,
    remove_clamp: bool = False,
    channels_last: bool = False,
) -> Export:
    """Write the model in mode "full", "simplified", "integer" or "tflite", having checked it against simulate mode.

    The default is "tflite" for a path that ends in .tflite, and "full" for any other.
    `simplify` lets onnxsim tidy the file. `remove_clamp` drops the saturation from a "simplified" one.
    `channels_last` gives the inputs and outputs of a "tflite" one the axis order that its layers use.
    """
    mode = _mode_for(Path(path), mode)
    batch = values.as_example(example)
    options = verified.Options(simplify, remove_clamp, channels_last)
    captured = capture(model, values.shapes_of(batch))
    file = verified.build(captured, batch, mode, options)
    _warn_unless_it_fits(captured)
    write_file(path, file.content)
    return Export(Path(path), mode, file.exactness, file.compared, len(file.content))
