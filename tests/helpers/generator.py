"""Running the vendor's generator, ai8x-synthesis.

BITTRUE_GENERATOR names its folder, and BITTRUE_GENERATOR_PYTHON a Python that has its requirements.
"""

import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

FOLDER = os.environ.get("BITTRUE_GENERATOR")
needs_generator = pytest.mark.skipif(not FOLDER, reason="BITTRUE_GENERATOR does not name ai8x-synthesis")

# Its imports take longer than a small network, so they are done once, and each job gets a fork.
_DRIVER = """
import json, os, sys, traceback
sys.path.insert(0, ".")
from izer.izer import main
for folder, words in json.load(sys.stdin):
    if not os.fork():
        log = os.open(folder + "/said.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.argv, status = ["ai8xize.py", *words], 1
        try:
            main()
            status = 0
        except BaseException:
            traceback.print_exc()
        import gc; gc.collect(); sys.stdout.flush(); sys.stderr.flush()
        os._exit(status)
    with open(folder + "/status.txt", "w") as stream:
        stream.write(str(os.wait()[1]))
"""


def generate(jobs):
    """Each job is a folder with network.yaml, quantized.pth.tar and sample.npy, and the options. Writes `firmware`."""
    commands = []
    for folder, options in jobs:
        files = {"config-file": "network.yaml", "checkpoint-file": "quantized.pth.tar", "sample-input": "sample.npy"}
        words = [word for key, name in files.items() for word in (f"--{key}", str(folder / name))]
        words += ["--test-dir", str(folder), "--prefix", "firmware", "--no-version-check", "--verbose", "--overwrite"]
        commands.append((str(folder), [*words, "--yamllint", "none", *options]))
    python = os.environ.get("BITTRUE_GENERATOR_PYTHON", sys.executable)
    subprocess.run([python, "-c", _DRIVER], input=json.dumps(commands), text=True, cwd=FOLDER, check=True)
    return [_verdict(Path(folder)) for folder, _ in commands]


def assert_generated(folders, cli):
    """The generator must take each converted folder, given with its options, and compute what its description does."""
    for folder, _ in folders:
        if (folder / "generator_sample.npy").exists():
            (folder / "generator_sample.npy").replace(folder / "sample.npy")
    verdicts = generate(folders)
    assert [folder.name for (folder, _), verdict in zip(folders, verdicts) if verdict is None] == []
    for folder, _ in folders:
        cli("compare", folder / "network.yaml", "-c", folder / "quantized.pth.tar", "--against", folder / "firmware")


def digest(expected):
    """Of a known answer, as its bytes by their address."""
    return zlib.crc32(np.array(sorted(expected.items()), "<i8").tobytes())


def _verdict(folder):
    """None for a refusal."""
    if (folder / "status.txt").read_text() != "0":
        return None
    body = (folder / "firmware" / "sampleoutput.h").read_text().partition("{")[2]
    words, expected = [int(word, 16) for word in re.findall(r"0x\w+", body)], {}
    while words[0]:
        start, mask, count = words[:3]
        for index, word in enumerate(words[3 : 3 + count]):
            expected |= {start + 4 * index + i: word >> 8 * i & 255 for i in range(4) if mask >> 8 * i & 255}
        words = words[3 + count :]
    cycles = re.search(r"Total +([\d,]+) cycles", (folder / "firmware" / "log.txt").read_text())
    return {"answer": digest(expected), "cycles": cycles and int(cycles[1].replace(",", ""))}
