"""The program among others: closed pipes and Ctrl-C."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.common import edit_checkpoint

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes and signals")
PROGRAMS = {"module": [sys.executable, "-m", "bittrue"], "script": [Path(sys.executable).with_name("bittrue")]}


def unread(*arguments, streams=("stdout", "stderr")):
    """The command's exit status if nobody reads these streams, and what the other one shows."""
    reader, writer = os.pipe()
    os.close(reader)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **dict.fromkeys(streams, writer)}
    done = subprocess.run([*PROGRAMS["module"], *arguments], **pipes)
    os.close(writer)
    return done.returncode, done.stderr or b""


@pytest.mark.slow
def test_a_closed_pipe_changes_no_status_and_no_report(cli, demo):
    Path("model.py").write_text("print('loading' * 9999)\n" + Path("model.py").read_text())
    cli("golden", "record", *demo, "--vectors", "2", "-o", "set")
    assert unread("golden", "check", "set", "--junit", "r.xml")[0] == 0
    assert 'failures="0"' in Path("r.xml").read_text()
    edit_checkpoint("quantized.pth.tar", lambda state: state["conv2.output_shift"].sub_(1))
    assert unread("golden", "check", "set", "--json", "r.json")[0] == 1
    assert json.loads(Path("r.json").read_text())["equal"] is False
    assert unread("inspect", *demo, "-c", "trained.pth.tar", "--json", "i.json", streams=["stderr"])[0] == 0  # it warns
    assert Path("i.json").exists()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("--help", 0), ("--version", 0), ("--nonsense", 2), ("golden record m.py -o x --vectors 0", 2)],
)
def test_a_closed_pipe_and_the_parser(arguments, status):
    assert unread(*arguments.split())[0] == status
    assert status or unread(*arguments.split(), streams=["stdout"]) == (0, b"")
    closed = subprocess.run(["sh", "-c", f'"$0" -m bittrue {arguments} >&- 2>&-', sys.executable])
    assert closed.returncode == status


CTRL_C = """
import os, signal, sys

class Finalized:  # Python prints what a finalizer raises, and goes on
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name == os.environ["AT"]:
            sys.meta_path.remove(self)
            Finalized() if "." in name else signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
"""


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("module", ["typer", "rich.console", "torch", "torch._utils"])
def test_ctrl_c_during_start_up(program, module, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CTRL_C)
    environment = {**os.environ, "AT": module, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([*PROGRAMS[program], "demo"], capture_output=True, env=environment, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, b"")


def test_an_unexpected_error_can_be_traced(monkeypatch, capsys):
    from bittrue.cli import main

    monkeypatch.setattr("bittrue.simulator.golden.finding.find", lambda _: 1 / 0)
    assert main(["golden", "check", "."]) == 2
    assert "BITTRUE_DEBUG=1" in capsys.readouterr().err
    monkeypatch.setenv("BITTRUE_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        main(["golden", "check", "."])
