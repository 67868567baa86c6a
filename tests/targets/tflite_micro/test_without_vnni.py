"""Exports under valgrind, which offers AVX2 without VNNI. Its negative control is in test_integer.py."""

import pickle
import platform
import shutil
import subprocess
import sys

import pytest

import bittrue

from helpers.common import assert_same
from helpers.int8_files import OPERATORS, inputs_for, on_micro, single_operator, small_network

RUN_FILES = """
import pickle, sys, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
jobs = pickle.load(sys.stdin.buffer)
pickle.dump([onnxruntime.InferenceSession(file, options).run(None, feed) for file, feed in jobs], sys.stdout.buffer)
"""


@pytest.mark.skipif(not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86-64")
@pytest.mark.slow
def test_exports_equal_the_oracle(tmp_path):
    jobs, expected = [], []
    for content in [*(single_operator(kind, 0) for kind in OPERATORS), *map(small_network, range(6))]:
        (tmp_path / "net.tflite").write_bytes(content)
        model, inputs = bittrue.load(tmp_path / "net.tflite"), inputs_for(content, 3)
        for mode in ("full", "integer"):
            file = bittrue.export(model, None, tmp_path / "net.onnx", mode).path.read_bytes()
            jobs.append((file, {f"input{index}": x for index, x in enumerate(inputs)}))
            expected.append(on_micro(content, inputs))
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", RUN_FILES]
    done = subprocess.run(command, input=pickle.dumps(jobs), stdout=subprocess.PIPE, check=True)
    for found, wanted in zip(pickle.loads(done.stdout), expected, strict=True):
        assert_same(found, wanted)
