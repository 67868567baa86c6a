"""What the generator wrote for a small network, and what a board prints."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import random_descriptions
from generator_support import generate, needs_generator

NET = ["net.yaml", "-c", "q.pth.tar", "--sample", "sample.npy"]
ANSWER = [-10733, -10881, -17866]


@pytest.fixture(autouse=True)
def _files(case):
    case("firmware-files")


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def said(printed):
    return " ".join((printed.out + printed.err).split())


def printed(rows):
    lines = [f"[{x:7d}] -> Class {k}: 33.3%" for row in rows for k, x in enumerate(row)]
    return "\r\n".join(["Waiting...", "*** PASS ***", *lines, "Time: 12 us"])


@pytest.mark.parametrize("model", ["net.yaml", "model.py"])
def test_sampledata_is_a_sample(model, cli):
    arguments = ["run", model, "-c", "q.pth.tar", "--sample", "sampledata.h", "-o", "out.npz"]
    cli(*arguments, "--input-shape", "3,4,4")
    assert np.load("out.npz")["output0"].ravel().tolist() == ANSWER
    assert "--input-shape" in said(cli(*arguments, status=2))
    assert "no input of shape" in said(cli(*arguments, "--input-shape", "2,4,4", status=2))
    edit("sampledata.h", "}", "")
    assert "cut short" in said(cli(*arguments, "--input-shape", "3,4,4", status=2))


@pytest.mark.parametrize(("old", "new"), [("0xffffd57f", "0xffffd580"), ("0x50400000", "0x50400004")])
def test_a_folders_known_answer(old, new, cli):
    assert "all 3 values are equal" in said(cli("compare", *NET, "--against", "."))
    edit("sampleoutput.h", old, new)
    cli("compare", *NET, "--against", ".", status=1)


def test_the_options_in_a_folder_are_honoured(cli):
    header = "// Created using ai8xize.py --test-dir x --softmax {}\n// Layer 0: 3x4x4, no pooling\n"
    Path("cnn.c").write_text(header.format("--device MAX78000"))
    cli("compare", *NET[:3], "--against", ".")
    assert "another --no-bias" in said(cli("compare", *NET, "--against", ".", "--no-bias", "0", status=2))
    Path("cnn.c").write_text(header.format("--no-bias 0"))
    cli("compare", *NET, "--against", ".", status=1)
    Path("cnn.c").write_text(header.format("--stop-after 0"))
    assert "--stop-after" in said(cli("compare", *NET, "--against", ".", status=2))


@pytest.mark.parametrize("encoding", ["ascii", "utf-16"])
def test_a_print_out_against_a_model(encoding, cli):
    cli("compare", *NET, "--against", "serial.txt")
    for rows, status in ([ANSWER] * 2, 0), ([ANSWER, [0, *ANSWER[1:]]], 1), ([ANSWER[:2]], 2), ([[*ANSWER, 0]], 2):
        Path("log.txt").write_text(printed(rows), encoding)
        cli("compare", "model.py", *NET[1:], "--against", "log.txt", status=status)


def c_array(header, name):
    body = re.search(rf"{name}\[GOLDEN_VECTORS\].*?= {{(.*?)}};", header, re.DOTALL)[1]
    return [[int(x, 0) for x in row.split(",")] for row in re.findall(r"{(.*?)}", body, re.DOTALL)]


def test_a_set_goes_to_a_board_and_back(cli):
    cli("golden", "record", *NET, "--vectors", "4", "--c-header", "set.h", "-o", "set")
    header = Path("set.h").read_text()
    words = [int(x, 16) for x in re.findall(r"0x\w+", Path("sampledata.h").read_text())]
    at, answers = c_array(header, "golden_sample_input_0").index(words), c_array(header, "golden_unload")
    assert answers[at] == ANSWER and "copy it to 0x50400000" in header
    if compiler := shutil.which("cc"):
        subprocess.run([compiler, "-fsyntax-only", "-x", "c", "set.h"], check=True)
    Path("log.txt").write_text(printed([*answers[:2], answers[2][:1]]))
    assert "first 2 of the set's 4" in said(cli("golden", "check", "set", "--outputs", "log.txt"))
    Path("log.txt").write_text(printed([answers[0], answers[0]]))
    cli("golden", "check", "set", "--outputs", "log.txt", status=1)
    cli("golden", "update", "set")
    assert Path("set.h").read_text() == header


_HOST = """
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sampleoutput.h>
#include "set.h"
#define CNN_OK 1
%s
static uint32_t got[1 << 18];
int main(void) {
  static const uint32_t answer[] = SAMPLE_OUTPUT;
  mmap((void *) 0x50000000, 0x5000000, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (const uint32_t *p = answer; *p; p += 3 + p[2])
    for (uint32_t i = 0; i < p[2]; i++) ((uint32_t *) (uintptr_t) p[0])[i] |= p[3 + i] & p[1];
  cnn_unload(got);
  return memcmp(got, golden_unload[0], sizeof golden_unload[0]) != 0;
}
"""


@needs_generator
@pytest.mark.parametrize("seed", range(0, 160, 2))
def test_against_generated_firmware(seed, cli, tmp_path):
    """Its own `cnn_unload` runs here, on memory that holds its known answer."""
    device, *_ = random_descriptions.write(seed, folder := tmp_path / "net")
    model = [folder / "network.yaml", "-c", folder / "quantized.pth.tar", "--device", device]
    sample, options = ["--sample", folder / "sample.npy"], ["--overlap-data", "--avg-pool-rounding"]
    options += ["--fifo"] * ("streaming: true" in model[0].read_text())
    if generate([(folder, ["--device", device, *options])]) == [None]:
        pytest.skip("refused")
    recorded = cli(
        "golden", "record", *model, *sample, options[1], "--vectors", "1", "--c-header", "set.h", "-o", "set"
    )
    if "will not compute" in said(recorded) or "may differ" in said(recorded):
        pytest.skip("a trap")
    cli("compare", *model[:3], "--against", folder / "firmware")
    header, data = Path("set.h").read_text(), (folder / "firmware" / "sampledata.h").read_text()
    for number, body in re.findall(r"SAMPLE_INPUT_(\d+) {(.*?)}", data, re.DOTALL):
        assert c_array(header, f"golden_sample_input_{number}") == [[int(x, 16) for x in re.findall(r"0x\w+", body)]]
    if "golden_unload" in header:
        unload = re.search(r"int cnn_unload.*?\n}", (folder / "firmware" / "cnn.c").read_text(), re.DOTALL)[0]
        Path("host.c").write_text(_HOST % unload)
        subprocess.run(["cc", "-w", "-I", folder / "firmware", "host.c", "-o", "host"], check=True)
        subprocess.run(["./host"], check=True)
