"""What `bittrue compare --against` may name, and the comparison for each.

It is an ONNX or TFLite file, a folder of generated firmware, or a board's results. With nothing named, the model is
compared with every engine and exact export mode.
"""

from dataclasses import dataclass
from pathlib import Path

from bittrue.files import InputError, c_arrays, reading
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.tflite.model import IDENTIFIER
from bittrue.graph.model import Model
from bittrue.importer.source import Source
from bittrue.simulator.compare import comparison, firmware
from bittrue.simulator.compare.board import with_model
from bittrue.simulator.compare.board.with_model import Batches
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.compare.source.comparing import find_source
from bittrue.simulator.reference import notes_on_state
from bittrue.targets.max7800x.devices import find_device
from bittrue.targets.max7800x.firmware.folder import Folder, read_folder

_ONNX_START = b"\x08"  # the tag of its first field, the version of the format


@dataclass(frozen=True)
class Against:
    path: Path | None
    folder: Folder | None  # if the path is that of generated firmware
    is_board: bool = False  # whether it is that of a board's results


def _is_onnx(path: Path) -> bool:
    try:
        return bool(read_onnx(path).graph.node)
    except InputError:
        return False


def holds_results(path: Path) -> bool:
    """Any file is taken for a board's results, unless its name or its content is that of a model."""
    if path.suffix.lower() in (".onnx", ".tflite") or not path.is_file() or c_arrays.holds_a_model(path):
        return False
    with reading(path, "a model or a board's results"), path.open("rb") as stream:
        start = stream.read(8)
    return start[4:] != IDENTIFIER and not (start.startswith(_ONNX_START) and _is_onnx(path))


def identify(path: Path | None, has_inputs: bool) -> Against:
    """A generated `sampleoutput.h` stands for its folder. `has_inputs` says whether the user gave inputs too."""
    if path is not None and path.name == "sampleoutput.h":
        path = path.parent
    if path is None or not path.is_dir():
        return Against(path, folder=None, is_board=path is not None and holds_results(path))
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
    model: Model,
    against: Against,
    given: Batches,
    given_or_default: Batches,
    partial: bool = False,
    scaled: bool | None = None,
    needs_layers: bool = False,
) -> Comparison:
    """Firmware is compared on the `given` inputs only, and shows no layers. `partial` accepts its missing results."""
    if scaled is not None and not against.is_board:
        raise InputError("--scaled or --unscaled is for a board's results, in --against. Leave it out.")
    if needs_layers and model.is_sequence:
        raise InputError("--reduce saves a layer without the state that it found. Leave it out, or use --reset.")
    if against.path is None or not (against.is_board or against.folder):
        if partial:
            raise InputError("--partial is for a generated folder or a board's results, in --against. Leave it out.")
        if needs_layers and against.path is not None and find_source(model, against.path):
            raise InputError(f"{against.path}: is a source, which rounds differently by design. Leave out --reduce.")
        return comparison.compare(model, given_or_default(), against.path)
    if needs_layers:
        raise InputError(f"{against.path}: shows no layers, so there is none to save. Leave out --reduce.")
    if against.folder is not None:
        result = firmware.against_folder(model, next(given()), against.folder, partial)
        result.notes += notes_on_state(model.with_sequence(True), count=1)
        return result
    return with_model.compare(model, given, against.path, partial, scaled)
