"""Find the lines of a serial log that hold the results, among boot banners and whatever else a board prints.

A line of numbers may begin with a *label*, such as `vector 3:`. The lines whose labels are the same but for their
digits form a *series*, and one series has the results. It is told by its labels and by how many numbers it has, and
never by their values. If two series could be the one, the log is refused.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bittrue.files import InputError
from bittrue.simulator.compare.board import numerals
from bittrue.simulator.compare.board.results import Wanted

# What terminals and logging libraries add to a line, in the order in which it is removed.
_ADDITIONS = (
    re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x00"),  # colours and cursor movements, and the zeros of a break
    re.compile(r"^[\ufffd\x01-\x08\x0e-\x1f]+|\x1a$"),  # the noise of a reset, and the end mark of a DOS file
    re.compile(r"\[[^\[\]]*\d:\d\d:\d\d[^\[\]]*\]"),  # [2026-01-31 12:00:00.123]
    re.compile(r"^(\d{4}-\d\d-\d\d[ T])?\d\d?:\d\d:\d\d([.:]\d+)?Z?\s*(->|>|:)?"),  # 12:00:00.123 ->
    re.compile(r"^\s*\[ *\d+\.\d+( +\d+\.\d+)?\](?= +\S)"),  # [   1.234567]
    re.compile(r"^\s*[IWEDV] \(\d+\) "),  # I (1234), of ESP-IDF
    re.compile(r"^\s*(#|//).*"),  # a comment
    re.compile(r"(?<=[\d\]}])\s+\([^()]*[A-Za-z][^()]*\)\s*$"),  # a remark behind the numbers: (12 ms)
)
_END_OF_LABEL = re.compile(r"[:=>]")
_LABEL_OF_WORDS = re.compile(r"[A-Za-z_ ]*[A-Za-z]\d*(?=[ \t,])")  # with nothing but a space or a comma to end it
_FEWEST_AFTER_WORDS = 3  # numbers. With fewer, such a line is a sentence
_VECTOR_NUMBER = re.compile(r"(?<![a-z])vector[ _#\[]*(\d+)", re.IGNORECASE)
_HEADING = re.compile(r"\W*(?:test |golden )?vector[ _#\[]*(\d+)\W*", re.IGNORECASE)
_NAMES_RESULTS = re.compile(r"\b(vector|out|outputs?|results?)\b")
_NAMES_INPUTS = re.compile(r"\b(in|inputs?)\b(?!.*\b(out|outputs?|results?)\b)")
_NAMES_KNOWN_ANSWERS = re.compile(r"\b(golden|ref|reference|want|wanted)\b")
_LARGEST_LIKE_A_BANNER = 2  # many a banner line ends in so many numbers
# As tflite-micro's examples and its tests report a failure, and a verdict that stands alone.
_FAILURE = re.compile(r"(Invoke|AllocateTensors)(\(\))? failed|SOME TESTS FAILED|^\W*FAIL(ED)?\W*$")
_PASSED = "*** PASS ***"  # the last line of the self-test that bittrue firmware writes

HOW_TO_PRINT = "Print each result as `vector N:` and its values, with N from 0."


@dataclass(frozen=True)
class Line:
    number: int
    label: str  # a line that continues the one before it has that one's
    words: list[str]
    vector: int | None  # as its label or a heading above it says

    @property
    def is_damaged(self) -> bool:
        return not all(map(numerals.is_number, self.words))


@dataclass
class _Series:
    key: str  # the words of its labels
    lines: list[Line] = field(default_factory=list)

    @property
    def total(self) -> int:
        return sum(len(line.words) for line in self.lines)

    @property
    def longest_block(self) -> int:
        """The most numbers in lines that follow each other directly."""
        longest = 0
        block = 0
        previous = 0
        for line in self.lines:
            block = len(line.words) + (block if line.number == previous + 1 else 0)
            longest = max(longest, block)
            previous = line.number
        return longest

    @property
    def names_inputs(self) -> bool:
        return _NAMES_INPUTS.search(self.key) is not None

    @property
    def names_results(self) -> bool:
        return _names_results(self.key)

    @property
    def is_called_results(self) -> bool:
        """As by `main: output`, and not by `output shape` or `vector 3 time`, which may be only about them."""
        return self.names_results and _NAMES_RESULTS.fullmatch(self.key.split()[-1]) is not None

    def __str__(self) -> str:
        first = self.lines[0]
        return f"line {first.number} ({first.label[-40:]!r})" if first.label else f"line {first.number} (bare numbers)"


def _key_of(label: str) -> str:
    return " ".join(re.findall("[a-z]+", label.lower()))


def _names_results(key: str) -> bool:
    return bool(_NAMES_RESULTS.search(key)) and not (_NAMES_INPUTS.search(key) or _NAMES_KNOWN_ANSWERS.search(key))


def _as_printed(text: str) -> str:
    """The line as the firmware's own code printed it."""
    for addition in _ADDITIONS:
        text = addition.sub("", text)
    return text.strip()


def failure_in(texts: Sequence[str]) -> str | None:
    for number, text in enumerate(texts, start=1):
        if found := _FAILURE.search(_as_printed(text)):
            return f"The board reports a failure: line {number} says {found[0][:40]!r}."
    return None


def _are_numbers(words: Sequence[str]) -> bool:
    return all(map(numerals.is_number, words))


def _look_like_numbers(words: Sequence[str]) -> bool:
    """Whether they were meant as numbers, though some are garbled or other text has come between."""
    flags = list(map(numerals.is_number, words))
    if len(words) == 1:
        return re.match(r"[-+]?\d.*[^\x20-\x7e]", words[0]) is not None
    return sum(flags) >= 2 and (all(flags[:2]) or 2 * sum(flags) > len(words))


def _split(text: str) -> tuple[str, list[str]] | None:
    """The label and the words behind it, which are numbers unless the line is damaged. None for any other text.

    The label is the shortest one that leaves only numbers. For example:

        3 -7 12                     has no label
        main: vector 2: 3 -7 12     has the label `main: vector 2:`
        output 3 -7 12              has the label `output`, since three numbers follow it
        out: 3 -7 wifi: up          has the label `out:`, and is damaged
        booting in 3                is other text
    """
    ends = [match.end() for match in _END_OF_LABEL.finditer(text)]
    for end in [0, *ends]:
        words = numerals.words_of(text[end:])
        is_cut_by_comment = end == 0 and not words
        if _are_numbers(words) and not is_cut_by_comment:
            return text[:end], words
        is_last_label = not ends or end == ends[-1]
        if not is_last_label and len(words) > 1 and _are_numbers(words[:2]):  # another message has broken in
            return text[:end], words
    if not ends and (label := _LABEL_OF_WORDS.match(text)):
        words = numerals.words_of(text[label.end() :])
        if len(words) >= _FEWEST_AFTER_WORDS and _are_numbers(words):
            return label[0], words
    end = ends[-1] if ends else 0
    words = numerals.words_of(text[end:])
    return (text[:end], words) if words and _look_like_numbers(words) else None


def _is_garbled_row(text: str, previous: Line) -> bool:
    """Whether this text, which is no line of numbers, was meant as one like the bare line before it."""
    if previous.label or not re.match(r'"?[-+]?[0-9]', text):
        return False
    return len(numerals.words_of(text)) == len(previous.words) or not re.search("[A-Za-z]", text)


def _goes_on(head: Line, count: int, size: int) -> bool:
    """Whether bare numbers continue this labelled line, which with its continuations has `count` numbers so far.

    They continue any label that stands alone, such as `scores:`. After a line such as `vector 0: 3 -7 12`, they are
    the rest of a wrapped result if that is short of `size` numbers.
    """
    if not _names_results(_key_of(head.label)):
        return bool(head.label) and not head.words
    return not head.words or (len(head.words) > _LARGEST_LIKE_A_BANNER and count % size != 0)


def _lines_of_numbers(texts: Sequence[str], size: int) -> Iterator[Line]:
    """They are numbered as in the file."""
    heading = None
    head = None
    count = 0
    for number, raw in enumerate(texts, start=1):
        text = _as_printed(raw)
        if not text:
            continue
        if match := _HEADING.fullmatch(text):
            heading = int(match[1])
            text = f"vector {heading}:"
        parts = _split(re.sub(r"#(?=\d+\s*[:=])", "", text))  # as in `vector #3:`, where it starts no comment
        if parts is None and head is not None and _is_garbled_row(text, head):
            parts = "", numerals.words_of(text)
        if parts is None:
            head = None
            continue
        label, words = parts
        if not label and head is not None and _goes_on(head, count, size):
            count += len(words)
            yield Line(number, head.label, words, head.vector)
            continue
        named = _VECTOR_NUMBER.search(label)
        head = Line(number, label, words, int(named[1]) if named else heading)
        count = len(words)
        if words:
            yield head


def _without_later_remarks(all_series: Sequence[_Series], texts: Sequence[str]) -> list[_Series]:
    """After numbered vectors and their verdict, a new kind of line holds results only if its label says so."""
    verdicts = [number for number, text in enumerate(texts, start=1) if _as_printed(text) == _PASSED]
    earlier = [series for series in all_series if verdicts and series.lines[0].number < verdicts[-1]]
    if not any(series.is_called_results and series.lines[0].vector is not None for series in earlier):
        return list(all_series)
    return [series for series in all_series if series in earlier or series.names_results]


def _candidates(all_series: Sequence[_Series], wanted: Wanted) -> list[_Series]:
    """Those that have a whole output in one block. Failing that, those whose labels say that they are results."""
    whole = [series for series in all_series if series.longest_block >= max(wanted.sizes)]
    if any(not series.names_inputs for series in whole):
        return whole
    named = [series for series in all_series if series.names_results]
    in_pieces = [series for series in named if series.total >= wanted.size or series.lines[0].vector is not None]
    return in_pieces or whole


def _outranks(series: _Series, rival: _Series, wanted: Wanted) -> bool:
    """Whether the rival is an echo of the inputs, or only looks like results as a banner may.

    So `output: ...` outranks `input: ...`, and the `clock: 96 48` of a boot banner ahead of it. It does not outrank
    `result: ...`. If no series outranks all the others, the log is refused.
    """
    is_bare = not series.key
    if rival.names_inputs:
        return series.names_results or is_bare
    if rival.is_called_results or (rival.names_results and not (series.is_called_results or is_bare)):
        return False
    if series.is_called_results and wanted.size <= _LARGEST_LIKE_A_BANNER:
        return True
    # Ahead of results that are taken in order and lack one, the rival may be the first of them, garbled.
    is_placed = series.lines[0].vector is not None or series.total >= wanted.vector_count * wanted.size
    comes_before = rival.lines[-1].number < series.lines[0].number
    return comes_before and is_placed and (series.names_results or (is_bare and series.total > rival.total))


def _choose(path: Path, candidates: Sequence[_Series], wanted: Wanted) -> _Series:
    for series in candidates:
        if all(_outranks(series, rival, wanted) for rival in candidates if rival is not series):
            return series
    first, second, *_ = sorted(candidates, key=lambda series: -series.total)
    raise InputError(
        f"{path}: the results may be the lines like {first} or those like {second}. Remove the lines that are none."
    )


def result_lines(path: Path, texts: Sequence[str], wanted: Wanted) -> list[Line]:
    """Empty if the log has no results."""
    by_key: dict[str, _Series] = {}
    for line in _lines_of_numbers(texts, wanted.size):
        key = _key_of(line.label)
        if "expect" not in key:  # a board that prints its known answers has not thereby computed them
            by_key.setdefault(key, _Series(key)).lines.append(line)
    candidates = _candidates(_without_later_remarks(list(by_key.values()), texts), wanted)
    if not candidates:
        return []
    lines = _choose(path, candidates, wanted).lines
    for line in lines:
        if line.is_damaged:
            raise numerals.no_number(path, line.number, line.words)
    return lines
