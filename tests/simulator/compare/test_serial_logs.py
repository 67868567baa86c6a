"""A serial log is read by its form, as terminals save it. A wrong value never passes, and an unclear log is refused."""

from pathlib import Path

import numpy as np
import pytest

import bittrue

from helpers.int8_files import Maker

BANNER = [
    "=~=~=~=~=~=~=~=~=~=~=~= PuTTY log 2026.01.31 12:00:00 =~=~=~=~=~=~=~=~=~=~=~=",
    "ets Jun  8 2016 00:22:57",
    "rst:0x1 (POWERON_RESET),boot:0x13 (SPI_FAST_FLASH_BOOT)",
    "load:0x3fff0030,len:1184",
    "load:0x40078000,len:13232",
    "I (29) boot: ESP-IDF v5.1.2 2nd stage bootloader",
    "*** Booting Zephyr OS build v3.6.0 ***",
    "Arena used: 2580",
    "Input shape: 1 49 10 1",
    "Output size: 6",
    "vectors: 3",
]


def passing_through(path, sizes):
    """A network whose outputs are its inputs, so that each test can write what a right board would."""
    maker = Maker(0)
    inputs = [maker.input([1, size], scale=0.5, zero=0) for size in sizes]
    path.write_bytes(maker.content(*(maker.add("RESHAPE", [x], maker.like(x)) for x in inputs)))
    return bittrue.load(path)


@pytest.fixture
def check(tmp_path):
    def run(rows, lines, sizes=None, encoding="utf-8", **options):
        rows = np.array(rows, np.int8)
        sizes = sizes or [rows.shape[1]]
        model = passing_through(tmp_path / "net.tflite", sizes)
        (tmp_path / "log.txt").write_bytes("\r\n".join([*lines, ""]).encode(encoding))
        inputs = tuple(np.split(rows, np.cumsum(sizes)[:-1], axis=1))
        return bittrue.compare(model, inputs, tmp_path / "log.txt", **options)

    return run


def text(row, separator=" "):
    return separator.join(map(str, row))


FORMS = {
    "bare": lambda n, row: [text(row)],
    "numbered": lambda n, row: [f"vector {n}: {text(row)}"],
    "from one": lambda n, row: [f"Vector #{n + 1}: [{text(row, ', ')}]"],
    "no space": lambda n, row: [f"vector {n}:{text(row, ',')},"],
    "unnumbered": lambda n, row: [f"Output = {{{text(row, ', ')}}}", f"took: {n + 12}"],
    "other word": lambda n, row: [f"test {n} -> {text(row)} (12 ms)"],
    "no colon": lambda n, row: [f"out {text(row)}"],
    "heading": lambda n, row: [f"--- vector {n} ---", text(row)],
    "heading and label": lambda n, row: [f"vector {n}:", f"  output0: {text(row)}", "  cycles: 1234"],
    "wrapped": lambda n, row: [f"vector {n}: {text(row[:4])}", f"   {text(row[4:])}"],
    "a value to a line": lambda n, row: [f"out[{index}] = {value}" for index, value in enumerate(row)],
    "hexadecimal": lambda n, row: [f"vector {n}: " + text(f"0x{value & 255:02x}" for value in row)],
    "Arduino": lambda n, row: [f"12:00:0{n}.123 -> vector {n}: {text(row)}"],
    "Arduino, bare": lambda n, row: [f"12:00:0{n}.123 -> {text(row)}"],
    "minicom": lambda n, row: [f"[2026-01-31 12:00:0{n}.123] {text(row)}"],
    "Zephyr": lambda n, row: [f"\x1b[1;32m[00:00:0{n}.123,456] <inf> main: vector {n}: {text(row)}\x1b[0m"],
    "ESP-IDF": lambda n, row: [f"\x1b[0;32mI ({990 + 7 * n}) app: output: {text(row)}\x1b[0m"],
    "other lines": lambda n, row: [f"vector {n}: {text(row)}", f"vector {n}: done in 12 ms", f"vector {n} argmax: 2"],
    "echo": lambda n, row: [f"input {n}: {text([9] * len(row))}", f"output {n}: {text(row)}"],
    "known answers": lambda n, row: [f"expected {n}: {text(ROWS[n])}", f"got {n}: {text(row)}"],
}
ROWS = [[0, -25, 26, 5, -128, 127], [1, 2, 3, 4, 5, 6], [-7, -8, 9, 10, 11, -12]]


def log(form, rows):
    return [line for n, row in enumerate(rows) for line in FORMS[form](n, row)]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_only_with_every_value_right(form, check):
    assert "all 18 values are equal" in str(check(ROWS, [*BANNER, *log(form, ROWS), "done"]))
    wrong = [ROWS[0], [1, 2, 3, 4, 6, 6], ROWS[2]]
    result = check(ROWS, [*BANNER, *log(form, wrong)])
    assert result.differs
    assert result.first.element.index == (1, 4)

    short = [*BANNER, *log(form, ROWS[:1] if form != "from one" else ROWS)[:: 2 if form == "from one" else 1]]
    result = check(ROWS, short)
    assert not result and not result.differs
    assert check(ROWS, short, partial=True)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "latin-1"])
def test_encodings_and_the_noise_of_a_reset(encoding, check):
    first, *rest = log("numbered", ROWS)
    noise = "\x00\xff\xfe" if encoding == "latin-1" else ""
    assert check(ROWS, ["caf\xe9", noise + first, *rest], encoding=encoding)


def test_a_vectors_number_says_which_input_it_is_for(check):
    lines = log("numbered", ROWS)
    assert check(ROWS, lines[::-1])
    assert check(ROWS, lines[2:], partial=True)
    assert "not for 1" in str(check(ROWS, [lines[0], lines[2], lines[0]]))
    assert check(ROWS, [f"vector {n}: {text(ROWS[2 - n])}" for n in (2, 1, 0)][::-1]).differs


def test_every_run_of_a_board_that_resets_is_compared(check):
    lines = log("numbered", ROWS)
    assert "all 30 values" in str(check(ROWS, [*lines[1:], *BANNER, *lines]))
    assert check(ROWS, ["vector 2: 1 1 1 1 1 1", *BANNER, *lines]).differs
    assert check(ROWS, [*lines, "vector 0: 0 -24"]).differs


def test_a_last_result_that_is_cut_short_is_compared(check):
    lines = log("numbered", ROWS[:2])
    assert "only 3 of 6 values" in str(result := check(ROWS, [*lines, "vector 2: -7 -8 9"]))
    assert not result
    assert check(ROWS, [*lines, "vector 2: -7 -8 0"]).differs


def test_one_value_among_banners(check):
    rows = [[5], [-3], [0]]
    assert check(rows, [*BANNER, *log("other lines", rows), "cycles: 99"])
    with pytest.raises(bittrue.BittrueError, match=r"line 1 .*'score:'.*line 2 .*'class:'"):
        check(rows, [f"{label}: {value}" for (value,) in rows for label in ("score", "class")])


@pytest.mark.parametrize("form", ["numbered", "unnumbered", "bare"])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_banner_that_has_as_many_numbers_as_a_result(form, size, check):
    rows = [row[:size] for row in ROWS]
    banner = ["Booting", f"Output dims: {text([1] * size)}", f"Version: {text([2] * size)}"]
    assert check(rows, [*banner, *log(form, rows)])
    assert check(rows, [*banner, *log(form, rows[::-1])]).differs


def test_several_outputs(check):
    lines = [
        f"vector {n} output {k}: {text(part)}" for n, x in enumerate(ROWS) for k, part in enumerate((x[:3], x[3:]))
    ]
    assert check(ROWS, lines, sizes=[3, 3])
    swapped = [line.replace("output 0", "output 2").replace("output 1", "output 0") for line in lines]
    with pytest.raises(bittrue.BittrueError, match="line 1"):
        check(ROWS, swapped, sizes=[3, 3])


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (BANNER, "has no line with the 6 value"),
        ([f"expected {n}: {text(row)}" for n, row in enumerate(ROWS)], "has no line with"),
        ([f"{x}: {text(row)}" for row in ROWS for x in ("cmsis", "plain")], "'cmsis:'.*'plain:'"),
        ([f"golden vector {n}: {text(row)}" for n, row in enumerate(ROWS)] + ["got: 1 1 1 1 1 1"], "line 1.*line 4"),
        (["vector 0: 0 -25 2\xff6 5 -128 127"], "line 1: .* is no number"),
        (["vector 0: 0 -25 26 I (31) wifi: up", "5 -128 127"], "line 1: 'I' is no number"),
        (["vector 0: 0 -25 5 -128 127", "vector 1: 1 2 3 4 5 6"], "line 1: begins a result of 5 numbers"),
        (["boot", "0 0 -25 26 5 -128 127"], "line 2: begins a result of 7 numbers"),
        ([f"vector 7: {text(ROWS[0])}"], "has vector 7"),
        ([f"test {n}: {text(ROWS[n])}" for n in (0, 2)], "nothing tells which input"),
        ([f"x {text(ROWS[0])}", text(ROWS[1]), text(ROWS[2])], "line 2 .*line 1"),
        (log("unnumbered", ROWS * 2), "has 6 results, for 3 inputs"),
        (["vector 0: 0.0 -12.5 13.0 2.5 -64.0 63.5"], "do not dequantize"),
    ],
)
def test_what_is_unclear_is_refused(lines, words, check):
    with pytest.raises(bittrue.BittrueError, match=words):
        check(ROWS, lines, partial=True)


@pytest.mark.parametrize(
    "verdict", ["*** FAIL ***", "E (12) app: Invoke() failed", "~~~SOME TESTS FAILED~~~", "FAILED"]
)
def test_the_boards_own_failure_fails_with_right_values_or_none(verdict, check):
    assert check(ROWS, [*log("numbered", ROWS), verdict]).differs
    assert check(ROWS, [verdict]).differs
    assert check(ROWS, ["W (3) psram: probe failed", *log("numbered", ROWS), "0 tests FAILED"])


@pytest.mark.parametrize("name", ["board.txt", "board.log", "board", "board.npy", "board.bin"])
def test_the_outputs_that_tflite_micro_gave(name, case, cli):
    case("board-output-for-tflite")
    expected = np.load("expected.npy")
    Path("board.txt").rename(name)
    if name == "board.npy":
        np.save(name, expected)
    elif name == "board.bin":
        expected.tofile(name)
    assert "all 32 values are equal" in cli("compare", "net.tflite", "--inputs", "x.npy", "--against", name).out
    assert "--inputs" in cli("compare", "net.tflite", "--against", name, status=2).err


def test_a_chips_results_may_be_numbered_too(case, cli):
    case("firmware-files")
    net = ["net.yaml", "-c", "q.pth.tar", "--sample", "sample.npy"]
    for last, status in ((-17866, 0), (-17865, 1)):
        Path("log.txt").write_text(f"Waiting...\nvector 0: -10733 -10881 {last}\n")
        cli("compare", *net, "--against", "log.txt", status=status)


def test_a_model_under_another_name_is_no_log(case, cli):
    case("board-output-for-tflite")
    cli("export", "net.tflite", "-o", "net.onnx")
    Path("net.onnx").rename("net.pb")
    assert "net.pb: all" in cli("compare", "net.tflite", "--against", "net.pb").out
