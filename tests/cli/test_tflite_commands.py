import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("ai_edge_litert")


def test_export_run_and_compare(cli, demo):
    cli("export", *demo, "-o", "net.tflite", "--channels-last", "--json", "export.json")
    report = json.loads(Path("export.json").read_text())
    assert (report["mode"], report["exact"], report["size"]) == ("tflite", True, Path("net.tflite").stat().st_size)
    assert "values are equal" in cli("compare", *demo, "--against", "net.tflite", "--inputs", "inputs.npy").out
    cli("run", *demo, "--engine", "litert", "-o", "out.npz")
    assert ".onnx" in cli("export", *demo, "--mode", "full", "-o", "net.tflite", status=2).err


def test_damaged_files_cannot_be_compared(cli, demo):
    cli("export", *demo, "-o", "net.tflite")
    good = Path("net.tflite").read_bytes()
    cut = [good[:size] for size in (0, 3, 8, 40, len(good) // 2, len(good) - 200, len(good) - 4)]
    for content in (*cut, Path("sample.npy").read_bytes(), good[:8] + b"\xff" * 999):
        Path("bad.tflite").write_bytes(content)
        assert "error: bad.tflite: " in cli("compare", *demo, "--against", "bad.tflite", status=2).err
    assert "does not exist" in cli("compare", *demo, "--against", "absent.tflite", status=2).err


PROGRAM = """
import sys
from bittrue.cli import main
import bittrue.simulator.compare.verified
assert "ai_edge_litert" not in sys.modules
sys.exit(main(sys.argv[1:]))
"""


def test_litert_is_imported_late_and_stays_off_standard_output(demo):
    command = [sys.executable, "-c", PROGRAM, "export", *demo, "-o", "net.tflite"]
    (line,) = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert line.startswith("Wrote net.tflite, mode tflite")
