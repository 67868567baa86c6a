"""Compare a board's results with what is expected of it.

A dump holds either the chip's integers, or those times the final scale. Its values never decide which, or a board that
is wrong by just that factor would pass. The caller may say it. Otherwise a dump of integers is taken for the chip's, as
in the C header, and a dump of floats for the scaled outputs, as the model returns them.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bittrue.files import InputError, listing
from bittrue.files.values import Array, Arrays
from bittrue.simulator.compare import tails
from bittrue.simulator.compare.board.results import BoardResults, Wanted
from bittrue.simulator.compare.results import Check, TensorResult

_READ_AS_SCALED = (
    "It holds floats, so it is compared with the outputs times their final scale. "
    "For the chip's integers, give --unscaled (scaled=False)."
)
_READ_AS_UNSCALED = (
    "It holds integers, so it is compared with the chip's, ahead of their final scale. "
    "If the board applies that scale, give --scaled (scaled=True)."
)
_PRINT_ALL_DIGITS = "A float is read back exactly only if it is printed with nine digits, as by %.9g."


@dataclass(frozen=True)
class Expected:
    """Every array has a row for each vector, at least up to the last that the board has a result for."""

    outputs: Arrays  # as the board has them, ahead of any final scale
    scaled_outputs: Arrays | None = None  # None unless a final scale may set them apart from those
    layers: Mapping[str, Array] = field(default_factory=dict)
    float_tails: Container[int] = ()  # the outputs that the host computes in floating point


def report_missing(check: Check, missing: str, remedy: str, partial: bool) -> None:
    """`missing` is a sentence that says what the firmware's results lack."""
    if partial:
        check.notes.append(missing)
    else:
        check.unchecked.append(f"{missing} {remedy}, or give --partial (partial=True) to check only what is there.")


def _compare_layers(results: BoardResults, expected: Expected, partial: bool) -> list[TensorResult]:
    unknown = [name for name in results.layers if name not in expected.layers]
    if unknown:
        raise InputError(
            f"{results.path}: has layer {listing(unknown)}, which the network lacks. "
            f"Name one of {listing(expected.layers)}."
        )
    tensors = []
    for name, values in expected.layers.items():
        if name in results.layers:
            dumped = results.layers[name]
            tensor = TensorResult(name, "layer")
            tensor.add(values[: len(np.atleast_1d(dumped))] if partial else values, dumped)
            tensors.append(tensor)
    return tensors


def _compare_output(tensor: TensorResult, expected: Array, vectors: Array, actual: Array, present: Array) -> None:
    if expected.dtype == np.float32:  # a float32 is read back as the float32 that it was printed from
        with np.errstate(over="ignore"):
            actual = actual.astype(np.float32)
    tensor.add_present(expected[vectors], actual, present)
    if tensor.element is not None:
        row, *within_row = tensor.element.index
        tensor.element = replace(tensor.element, index=(int(vectors[row]), *within_row))


def compare_values(results: BoardResults, expected: Expected, partial: bool, scaled: bool) -> Check:
    """Every value that is there. What is missing is not reported."""
    check = Check(str(results.path), _compare_layers(results, expected, partial))
    outputs = expected.scaled_outputs if scaled and expected.scaled_outputs else expected.outputs
    wanted = Wanted.like(outputs, vector_count=len(outputs[0]))
    columns = zip(outputs, wanted.by_output(results.values), wanted.by_output(results.present))
    for index, (output, actual, present) in enumerate(columns):
        tensor = TensorResult(f"output{index}", "tail" if index in expected.float_tails else "output")
        _compare_output(tensor, output, results.vectors, actual, present)
        check.tensors.append(tensor)
    return check


def _require_stored_integers(results: BoardResults, expected: Expected) -> None:
    """Many examples of firmware print dequantized outputs, which could only be compared with a tolerance."""
    if expected.scaled_outputs is not None:
        return
    wanted = Wanted.like(expected.outputs, vector_count=len(expected.outputs[0]))
    for index, (dtype, values) in enumerate(zip(wanted.dtypes, wanted.by_output(results.values))):
        fractions = values[np.isfinite(values) & (values != np.round(values))]
        if dtype.kind in "iu" and fractions.size:
            raise InputError(
                f"{results.path}: has {fractions[0]:.9g} for output{index}, whose type is {dtype}. "
                "Print the tensor's stored integers, and do not dequantize them."
            )


def _hints(results: BoardResults, expected: Expected, scaled: bool | None) -> list[str]:
    """Another way in which the file may have been meant, for when its values differ."""
    hints = list(results.hints)
    if expected.scaled_outputs is None:
        if any(output.dtype.kind == "f" for output in expected.outputs):
            hints.append(_PRINT_ALL_DIGITS)
        return hints
    has_final_scale = not all(map(np.array_equal, expected.outputs, expected.scaled_outputs))
    if has_final_scale and scaled is None and not results.is_print_out:
        hints.append(_READ_AS_SCALED if results.has_floats else _READ_AS_UNSCALED)
    return hints


def judge(results: BoardResults, expected: Expected, partial: bool, scaled: bool | None) -> Check:
    """`scaled` says whether a dump includes the final scale. None leaves that to the type of its numbers."""
    if scaled and results.is_print_out:
        raise InputError(
            f"{results.path}: is the firmware's print-out, which has the chip's integers. Leave out --scaled."
        )
    _require_stored_integers(results, expected)
    check = compare_values(results, expected, partial, results.has_floats if scaled is None else scaled)
    if results.failure:
        check.faults.append(results.failure)
    if check.first:
        check.notes += _hints(results, expected, scaled)
    if results.missing:
        report_missing(check, results.missing, "Capture the whole run", partial)
    tails.require_equal_floats(check, "Print them with 9 digits, or record a model that stops before its tail.")
    return check
