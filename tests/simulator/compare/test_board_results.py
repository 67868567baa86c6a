"""A board's results pass only if they are whole, or `--partial` is given, and every value that is there is compared."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import bittrue

NET = ["net.yaml", "-c", "q.pth.tar", "--sample", "sample.npy"]
ANSWER = [-10733, -10881, -17866]  # the vendor's generator's, for the sample


@pytest.fixture(params=["compare", "golden"])
def check(request, case, cli):
    """Checks a log of three runs on the sample, with either command."""
    case("firmware-files")
    np.save("three.npy", np.stack([np.load("sample.npy")] * 3))
    command = ["compare", *NET, "--inputs", "three.npy", "--against", "log.txt"]
    if request.param == "golden":
        cli("golden", "record", *NET, "--inputs", "three.npy", "--vectors", "3", "-o", "set")
        command = ["golden", "check", "set", "--outputs", "log.txt"]

    def run(lines, *options, status):
        Path("log.txt").write_text("\r\n".join(lines))
        return cli(*command, *options, status=status).out

    return run


def lines_of(values):
    return [f"[{value:7d}] -> Class {label}: 33.3%" for label, value in enumerate(values)]


def test_missing_results_need_partial(check):
    whole = lines_of(ANSWER) * 3
    check(["*** PASS ***", *whole], status=0)
    for lines in (whole[:3], whole[:8], whole[:1], whole[1:], whole[:4] + whole[5:]):
        assert "--partial" in check(lines, status=2)
        check(lines, "--partial", status=0)


def test_an_incomplete_result_is_compared(check):
    wrong = lines_of([ANSWER[0], ANSWER[1] + 1, ANSWER[2]])
    for last in (wrong[:2], wrong[1:]):
        for options in ((), ("--partial",)):
            assert "1 of 8 values differ" in check([*lines_of(ANSWER) * 2, *last], *options, status=1)


def test_the_boards_own_failure_fails(check):
    for lines in (["*** FAIL ***"], [*lines_of(ANSWER) * 3, "*** FAIL ***"], ["Data mismatch (1/3) at address 0x5"]):
        assert "known-answer test failed" in check(lines, "--partial", "--junit", "r.xml", status=1)
        assert ElementTree.parse("r.xml").getroot().attrib["failures"] == "1"


def test_reports_do_not_call_a_short_log_equal(check):
    check(lines_of(ANSWER), "--json", "r.json", "--junit", "r.xml", "--html", "r.html", status=2)
    assert json.loads(Path("r.json").read_text())["equal"] is False
    assert ElementTree.parse("r.xml").getroot().attrib["errors"] == "1"
    assert "Could not check everything" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("words", "whole", "partial"),
    [
        ("0x50400000, 0xffffffff, 0x1, 0xffffd613", 2, 0),
        ("0x50400000, 0xffffffff, 0x1, 0xffffd614", 1, 1),
        ("0x50400000, 0x0000ffff, 0x3, 0xd613, 0xd57f, 0xba36", 2, 0),
        ("0x50400000, 0xffffffff, 0x1, 0xffffd613, 0x50400004, 0x000000ff, 0x1, 0x7e", 1, 1),
        ("0x50400000, 0xffffffff, 0x1, 0x0, 0x50400000, 0xffffffff, 0x3, 0xffffd613, 0xffffd57f, 0xffffba36", 2, 2),
    ],
)
def test_a_known_answer_with_gaps(words, whole, partial, case, cli):
    case("firmware-files")
    Path("sampleoutput.h").write_text(f"#define SAMPLE_OUTPUT {{ {words}, 0x0 }}\n")
    cli("compare", *NET, "--against", ".", status=whole)
    cli("compare", *NET, "--against", ".", "--partial", status=partial)


def test_partial_is_refused_where_it_means_nothing(case, cli):
    case("firmware-files")
    assert "Leave it out" in cli("compare", *NET, "--partial", status=2).err
    assert "--outputs" in cli("golden", "check", ".", "--partial", status=2).err


WRITERS = {
    "dump.txt": lambda values: np.savetxt("dump.txt", values, "%d"),
    "dump.bin": lambda values: values.astype("<i4").tofile("dump.bin"),
    "dump.npy": lambda values: np.save("dump.npy", values),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_short_dump(name, case, cli):
    case("firmware-files")
    np.save("three.npy", np.stack([np.load("sample.npy")] * 3))
    cli("golden", "record", *NET, "--inputs", "three.npy", "--vectors", "3", "-o", "set")
    values = np.array([*ANSWER, *ANSWER[:2]])
    WRITERS[name](values)
    with pytest.raises(bittrue.BittrueError, match="partial=True"):
        bittrue.golden.check("set", outputs=name)
    assert "all 5 values are equal" in str(bittrue.golden.check("set", outputs=name, partial=True))
    values[-1] += 1
    WRITERS[name](values)
    cli("golden", "check", "set", "--outputs", name, "--partial", status=1)
    WRITERS[name](values[:0])
    cli("golden", "check", "set", "--outputs", name, "--partial", status=2)


def test_a_dumped_layer_is_never_ignored(case, cli):
    case("firmware-files")
    cli("golden", "record", *NET, "--vectors", "1", "-o", "set")
    np.savez("dump.npz", output0=[ANSWER], **{"layer/typo": [[1]]})
    assert "which the network lacks" in cli("golden", "check", "set", "--outputs", "dump.npz", status=2).err
