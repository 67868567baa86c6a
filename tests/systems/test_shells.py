"""A printed command reaches its program with the arguments that were meant, in each shell that is installed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import pytest

from bittrue.files import shell

FOR_EVERY_SHELL = ["plain", "my models", "modèles", "a&b", "(x/255-[0.5,0.4])/0.2", "1,2", "it's", "a;b", "@a", "a^b"]
FOR_EVERY_SHELL += ["{a}", "#a", "50%", "~a", "//server/c$/a b", "--no-bias", "int16:x/32768"]
NOT_FOR_CMD = ["$HOME", "a`b", "it's $5", "it\u2019s $a"]


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """The start of a command that prints its arguments as JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=";" if sys.platform == "win32" else ":")
    Path("echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    return [Path(sys.executable).name, "echo.py"]


@pytest.fixture
def on_windows(monkeypatch):
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform="win32"))


def test_in_the_shell_of_this_system(echo):
    words = FOR_EVERY_SHELL if sys.platform == "win32" else FOR_EVERY_SHELL + NOT_FOR_CMD
    assert json.loads(subprocess.check_output(shell.command_line([*echo, *words]), shell=True)) == words


@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell")
def test_in_powershell(echo, on_windows):
    words = FOR_EVERY_SHELL + NOT_FOR_CMD
    Path("command.ps1").write_text(shell.command_line([*echo, *words]), "utf-8-sig")
    assert json.loads(subprocess.check_output(["pwsh", "-NoProfile", "-File", "command.ps1"])) == words


def test_paths_on_windows(on_windows):
    words = [PureWindowsPath(r"C:\nets\chip"), PureWindowsPath(r"D:\My Nets"), PurePosixPath("-set"), "$a"]
    assert shell.command_line(words) == """C:/nets/chip "D:/My Nets" ./-set '$a'"""
