"""Put the lines of a serial log together as results, and find the vector that each is for.

A label such as `vector 3:` says which it is. Results without one are taken in order, so none may be missing between.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bittrue.files import InputError, listing
from bittrue.simulator.compare.board import numerals
from bittrue.simulator.compare.board.log_lines import HOW_TO_PRINT, Line
from bittrue.simulator.compare.board.numerals import Numeral
from bittrue.simulator.compare.board.results import BoardResults, Wanted


@dataclass
class _Result:
    vector: int | None
    line: int  # in which it begins
    counters: list[int]  # the numbers in its first label
    numerals: list[Numeral] = field(default_factory=list)


def _counters(line: Line) -> list[int]:
    return [int(digits[:18]) for digits in re.findall("[0-9]+", line.label)]


def _wrong_count(path: Path, line: int, count: int, size: int) -> InputError:
    return InputError(
        f"{path}, line {line}: begins a result of {count} numbers, where the model gives {size}. If characters were "
        f"lost, capture the run again. Otherwise print nothing but the outputs there. {HOW_TO_PRINT}"
    )


def _assemble(path: Path, lines: Sequence[Line], size: int) -> list[_Result]:
    """A result may take several lines, and a line without a vector's number may hold several whole results."""
    results: list[_Result] = []
    previous_counters: list[int] = []
    for line in lines:
        written = [Numeral(word, line.number) for word in line.words]
        counters = _counters(line)
        last = results[-1] if results else None
        if last is not None and len(last.numerals) < size and last.vector == line.vector:
            if counters < previous_counters:  # such as `output0` after `output1`, or `out[0]` after `out[9]`
                raise _wrong_count(path, last.line, len(last.numerals), size)
            last.numerals += written
        elif line.vector is None and len(written) % size == 0:
            starts = range(0, len(written), size)
            results += [_Result(None, line.number, counters, written[start : start + size]) for start in starts]
        else:
            results.append(_Result(line.vector, line.number, counters, written))
        if len(results[-1].numerals) > size:
            raise _wrong_count(path, results[-1].line, len(results[-1].numerals), size)
        previous_counters = counters
    return results


def _require_no_gaps(path: Path, results: Sequence[_Result], size: int) -> None:
    """A short result is the start of a whole one if the log ends there, or if the board prints no more of any."""
    if len({len(result.numerals) for result in results}) == 1:
        return
    for result in results[:-1]:
        if len(result.numerals) < size:
            raise _wrong_count(path, result.line, len(result.numerals), size)


def _vectors_in_order(path: Path, results: Sequence[_Result], count: int) -> list[int]:
    """Firmware with one input may run it again and again."""
    if count == 1:
        return [0] * len(results)
    if len(results) > count:
        raise InputError(
            f"{path}: has {len(results)} results, for {count} inputs. The first too many is in line "
            f"{results[count].line}. Capture one run of the same inputs."
        )
    counters = [result.counters for result in results]
    is_constant = all(own == counters[0] for own in counters)
    starts_at_zero = all(position in own for position, own in enumerate(counters))
    is_whole_and_rising = len(results) == count and counters == sorted(counters)
    if not (is_constant or starts_at_zero or is_whole_and_rising):
        raise InputError(
            f"{path}: has {len(results)} results for {count} inputs, and their labels do not count up from 0, so "
            f"nothing tells which input each is for. {HOW_TO_PRINT}"
        )
    return list(range(len(results)))


def _vectors_by_number(path: Path, results: Sequence[_Result], count: int) -> list[int]:
    """They count from 0, unless they can only count from 1."""
    numbers = []
    for result in results:
        if result.vector is None:
            raise InputError(f"{path}, line {result.line}: has no vector's number, as others do. {HOW_TO_PRINT}")
        numbers.append(result.vector)
    if min(numbers) == 1 and max(numbers) == count:
        return [number - 1 for number in numbers]
    for number, result in zip(numbers, results):
        if number >= count:
            raise InputError(
                f"{path}, line {result.line}: has vector {number}, and there are {count} inputs, counted from 0. "
                "Check it with the inputs that the board ran."
            )
    return numbers


def _missing(results: Sequence[_Result], vectors: Sequence[int], wanted: Wanted) -> str | None:
    sentences = []
    absent = sorted(set(range(wanted.vector_count)) - set(vectors))
    if absent:
        found = wanted.vector_count - len(absent)
        sentences.append(f"It has results for only {found} of {wanted.vector_count} inputs, not for {listing(absent)}.")
    whole = {vector for vector, result in zip(vectors, results) if len(result.numerals) == wanted.size}
    short = next((result for vector, result in zip(vectors, results) if vector not in whole), None)
    if short is not None:
        sentences.append(f"The result in line {short.line} has only {len(short.numerals)} of {wanted.size} values.")
    return " ".join(sentences) or None


def as_results(path: Path, lines: Sequence[Line], wanted: Wanted) -> BoardResults:
    """`lines` are those that `result_lines` found, and there is at least one."""
    results = _assemble(path, lines, wanted.size)
    _require_no_gaps(path, results, wanted.size)
    hints = []
    if any(result.vector is not None for result in results):
        vectors = _vectors_by_number(path, results, wanted.vector_count)
        if 0 not in vectors:
            hints.append("Its vectors are taken to count from 0, and it has no vector 0.")
    else:
        vectors = _vectors_in_order(path, results, wanted.vector_count)
    values = np.zeros((len(results), wanted.size))
    present = np.zeros(values.shape, bool)
    for row, result in enumerate(results):
        values[row, : len(result.numerals)] = numerals.values_of(result.numerals, wanted)
        present[row, : len(result.numerals)] = True
    has_floats = any(numerals.has_floats(result.numerals) for result in results)
    missing = _missing(results, vectors, wanted)
    return BoardResults(path, np.array(vectors), values, present, has_floats, missing=missing, hints=hints)
