"""What `bittrue compare --against` may name, and the comparison for each.

It is an ONNX or TFLite file, a folder of generated firmware, or a board's print-out. With nothing named, the model is
compared with every engine and exact export mode.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bittrue.files import InputError
from bittrue.files.values import Batch
from bittrue.graph.model import Model
from bittrue.importer.source import Source
from bittrue.simulator.compare import comparison, firmware
from bittrue.simulator.compare.results import Comparison
from bittrue.targets.max7800x.devices import find_device
from bittrue.targets.max7800x.firmware.folder import Folder, read_folder

Batches = Callable[[], Iterator[Batch]]


@dataclass(frozen=True)
class Against:
    path: Path | None
    folder: Folder | None  # if the path is that of generated firmware


def identify(path: Path | None, has_inputs: bool) -> Against:
    """A generated `sampleoutput.h` stands for its folder. `has_inputs` says whether the user gave inputs too."""
    if path is not None and path.name == "sampleoutput.h":
        path = path.parent
    if path is None or not path.is_dir():
        return Against(path, folder=None)
    folder = read_folder(path)
    if has_inputs:
        raise InputError(f"{path}: is checked on its own sample. Leave out --inputs.")
    return Against(path, folder)


def require_as_generated(stated: Source, generated: Source, folder: Folder) -> None:
    """Refuse an option that the user has `stated`, if the folder was `generated` with another value of it."""
    contradicted = None
    if stated.device and find_device(stated.device).name != folder.device:
        contradicted = "--device"
    elif stated.no_bias and set(stated.no_bias) != set(generated.no_bias):
        contradicted = "--no-bias"
    elif stated.round_avg and not generated.round_avg:
        contradicted = "--avg-pool-rounding"
    if contradicted:
        raise InputError(f"{folder.answer.parent}: was generated with another {contradicted}. Leave that option out.")


def compare(
    model: Model, against: Against, given: Batches, given_or_default: Batches, partial: bool, needs_layers: bool
) -> Comparison:
    """Firmware is compared on the `given` inputs only, and shows no layers. `partial` accepts its missing results."""
    result = None
    if against.folder is not None:
        result = firmware.against_folder(model, next(given()), against.folder, partial)
    elif against.path is not None:
        result = firmware.against_print_out(model, given(), against.path, partial)
    if result is None:
        if partial:
            raise InputError("--partial is for a generated folder or a board's print-out, in --against. Leave it out.")
        return comparison.compare(model, given_or_default(), against.path)
    if needs_layers:
        raise InputError(f"{against.path}: shows no layers, so there is none to save. Leave out --reduce.")
    return result
