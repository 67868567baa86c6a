"""A folder that the generator wrote, and the options that it noted there."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

from bittrue.files import InputError, UnsupportedError
from bittrue.files.values import Shape
from bittrue.targets.max7800x.devices import MAX78000, MAX78002
from bittrue.targets.max7800x.firmware.answers import Expected, read_known_answer
from bittrue.targets.max7800x.firmware.c_source import read_text

_NOT_SIMULATED = (
    *("--start-layer", "--stop-after", "--skip-checkpoint-layers", "--skip-yaml-layers", "--output-width"),
    *("--ignore-activation", "--synthesize-input", "--reshape-inputs", "--legacy-test", "--input-split"),
)


@dataclass(frozen=True)
class Folder:
    sample: Path
    answer: Path
    expected: Expected
    device: str
    no_bias: str | None
    round_avg: bool | None  # None if the options are not noted
    input_shape: Shape | None


def _options(path: Path, command: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--no-bias")
    parser.add_argument("--avg-pool-rounding", action="store_true")
    parser.add_argument("--sample-filename", default="sampledata.h")
    parser.add_argument("--sample-output-filename", default="sampleoutput.h")
    words = command.split()
    for option in _NOT_SIMULATED:
        if any(word.partition("=")[0] == option for word in words):
            raise UnsupportedError(f"{path}: was generated with {option}, which bittrue lacks. Generate it without.")
    try:
        return parser.parse_known_args(words)[0]
    except (argparse.ArgumentError, SystemExit) as error:
        raise InputError(f"{path}: the options after 'Created using' are not the generator's ({error}).") from error


def read_folder(folder: Path) -> Folder:
    sources = [path for name in ("cnn.c", "main.c") if (path := folder / name).is_file()]
    text = "".join(read_text(path, "generated source") for path in sources)
    noted = re.search(r"Created using (.*)", text)
    options = _options(folder, noted[1] if noted else "")
    answer = folder / Path(options.sample_output_filename).name
    if not answer.exists() and (folder / "main.c").is_file():
        answer = folder / "main.c"
    if not (expected := read_known_answer(answer)):
        raise InputError(f"{answer}: holds no known answer. Generate the folder without --no-kat.")
    assert MAX78002.capacity
    device = MAX78002 if min(expected) >= MAX78002.capacity.memory.address else MAX78000
    first = re.search(r"// Layer 0\b[^:\n]*: (\d{1,5}(?:x\d{1,5}){1,2})[ ,]", text)
    shape = tuple(map(int, first[1].split("x"))) if first else None
    rounds = options.avg_pool_rounding if noted else None
    return Folder(
        folder / Path(options.sample_filename).name, answer, expected, device.name, options.no_bias, rounds, shape
    )
