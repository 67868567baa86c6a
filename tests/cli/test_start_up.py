"""A command starts quickly because it imports only what it needs. Each test runs the program in a fresh process."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers.int8_files import inputs_for, small_network

PROGRAM = """
import json, sys
from bittrue.cli import main
status = main()
with open("modules.json", "w") as file:
    json.dump(list(sys.modules), file)
sys.exit(status)
"""
NOT_FOR_TFLITE = {"torch", "onnx", "onnx_ir", "onnxruntime", "yaml", "bittrue.targets.max7800x.placement"}


def imported_by(command):
    subprocess.run([sys.executable, "-c", PROGRAM, *command.split()], check=True)
    return set(json.loads(Path("modules.json").read_text()))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tflite_file():
    content = small_network(3, "int8", ["CONV_2D", "FULLY_CONNECTED", "SOFTMAX"])
    Path("net.tflite").write_bytes(content)
    np.save("x.npy", inputs_for(content, 3)[0])


@pytest.mark.parametrize("command", ["--help", "--version", "export --help"])
def test_help_imports_no_numerical_library(command, capfd):
    modules = imported_by(command)
    assert "bittrue" in capfd.readouterr().out
    assert "typer" in modules
    assert modules & {"numpy", *NOT_FOR_TFLITE} == set()


@pytest.mark.parametrize(
    "command",
    [
        "run net.tflite --inputs x.npy -o y.npz",
        "evaluate net.tflite --inputs x.npy --labels labels.npy --metric mse --engine numpy",
        "inspect net.tflite",
    ],
)
def test_a_tflite_file_needs_no_library_for_other_models(command, tflite_file, cli):
    cli("run", "net.tflite", "--inputs", "x.npy", "-o", "labels.npz")
    with np.load("labels.npz") as results:
        np.save("labels.npy", results["output0"])
    modules = imported_by(command)
    assert "ai_edge_litert" in modules
    assert modules & NOT_FOR_TFLITE == set()


SHOWING_THE_COLLECTOR = """
import gc
from bittrue.cli import main, output
output.say = lambda *_: print(gc.isenabled(), gc.get_freeze_count() > 0)
main()
"""


def test_a_command_works_with_the_garbage_collector_on_and_the_libraries_exempt(tflite_file):
    command = [sys.executable, "-c", SHOWING_THE_COLLECTOR, "run", "net.tflite", "--inputs", "x.npy", "-o", "y.npz"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "True True"


def test_a_calling_program_keeps_its_garbage_collector(tflite_file, cli):
    before = (gc.isenabled(), gc.get_freeze_count())
    cli("inspect", "net.tflite")
    assert (gc.isenabled(), gc.get_freeze_count()) == before
