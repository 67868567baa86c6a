"""Check a board's outputs against a set: the firmware's print-out, or a dump of numbers.

A dump holds either the chip's integers, or those times the final scale. Its values never decide which, or a board that
is wrong by just that factor would pass. The caller may say it. Otherwise a dump of integers is taken for the chip's, as
in the C header, and a dump of floats for the scaled outputs, as the model returns them.
"""

import math
from pathlib import Path

import numpy as np

from bittrue.files import InputError, PathLike, existing, listing
from bittrue.files.values import Array
from bittrue.simulator.compare import firmware, tails
from bittrue.simulator.compare.results import Check, TensorResult
from bittrue.simulator.golden.dump_files import Dump, is_text, read_dump
from bittrue.simulator.golden.header import chip_outputs
from bittrue.simulator.golden.store import GoldenSet
from bittrue.targets.max7800x.firmware.answers import read_print_out

_READ_AS_SCALED = (
    "It holds floats, so it is compared with the outputs times their final scale. "
    "For the chip's integers, give --unscaled (scaled=False)."
)
_READ_AS_UNSCALED = (
    "It holds integers, so it is compared with the chip's, ahead of their final scale. "
    "If the board applies that scale, give --scaled (scaled=True)."
)


def _compare_layers(path: Path, golden: GoldenSet, dump: Dump, partial: bool) -> list[TensorResult]:
    recorded = golden.expected.layers
    unknown = [name for name in dump.layers if name not in recorded]
    if unknown:
        raise InputError(f"{path}: has layer {listing(unknown)}, which the set lacks. Name one of {listing(recorded)}.")
    tensors = []
    for name, expected in recorded.items():
        if name in dump.layers:
            dumped = dump.layers[name]
            tensor = TensorResult(name, "layer")
            tensor.add(expected[: len(np.atleast_1d(dumped))] if partial else expected, dumped)
            tensors.append(tensor)
    return tensors


def _compare_start(tensor: TensorResult, expected: Array, dumped: Array) -> None:
    """Compare the dumped values with the first of those that are expected."""
    # A float32 is read back as the float32 that it was printed from.
    actual = np.zeros(expected.size, np.float32 if expected.dtype == np.float32 else np.float64)
    actual[: dumped.size] = dumped.ravel()
    present = np.arange(expected.size) < dumped.size
    tensor.add_present(expected, actual.reshape(expected.shape), present.reshape(expected.shape))


def _compare_outputs(golden: GoldenSet, dump: Dump, scaled: bool) -> list[TensorResult]:
    tensors = []
    for index, (recorded, unscaled) in enumerate(zip(golden.expected.outputs, chip_outputs(golden))):
        is_float_tail = index in golden.hosted_outputs and recorded.dtype.kind == "f"
        tensor = TensorResult(f"output{index}", "tail" if is_float_tail else "output")
        _compare_start(tensor, recorded if scaled or is_float_tail else unscaled, dump.outputs[index])
        tensors.append(tensor)
    return tensors


def _check_numbers(path: Path, golden: GoldenSet, partial: bool, scaled: bool | None) -> tuple[Check, int]:
    unscaled = chip_outputs(golden)
    dump = read_dump(path, unscaled, partial)
    check = Check(str(path), _compare_layers(path, golden, dump, partial))
    check.tensors += _compare_outputs(golden, dump, dump.has_floats if scaled is None else scaled)
    has_final_scale = any(output["final_scale"] for output in golden.manifest["outputs"])
    if has_final_scale and scaled is None and check.first:
        check.notes.append(_READ_AS_SCALED if dump.has_floats else _READ_AS_UNSCALED)
    tails.require_equal_floats(check, "Print them with 9 digits, or record a model that stops before its tail.")
    dumped_values = sum(output.size for output in dump.outputs)
    all_values = sum(output.size for output in unscaled)
    if dumped_values < all_values:
        check.notes.append(f"It has only the first {dumped_values:,} of {all_values:,} values.")
    vectors_begun = math.ceil(dump.outputs[0].size / unscaled[0][0].size)
    return check, vectors_begun


def check_dump(path: PathLike, golden: GoldenSet, partial: bool, scaled: bool | None = None) -> tuple[Check, int]:
    """The check, and the number of vectors that it covers. `scaled` says whether a dump includes the final scale."""
    file = existing(path, "dump")
    unscaled = chip_outputs(golden)
    printed = None
    if is_text(file):
        printed = read_print_out(file, [output.shape[1:] for output in unscaled], wide=unscaled[0].dtype != np.int8)
    if printed is None:
        return _check_numbers(file, golden, partial, scaled)
    if scaled:
        raise InputError(f"{file}: is the firmware's print-out, which has the chip's integers. Leave out --scaled.")
    count = len(printed.values)
    if count > golden.count:
        raise InputError(f"{file}: has {count} results, and the set has {golden.count} vectors. Capture one run of it.")
    return firmware.check_print_out(str(file), printed, unscaled[0][:count], golden.count, partial), count
