"""The manual's snippets run, in the folder that `bittrue demo -o` writes, and its links lead somewhere."""

import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bittrue.precision.torch_versions import torchscript_options

from helpers.common import ROOT, SHARED, needs_shared

INDEX = ROOT / "docs" / "README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|console|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_snippets(page, cli, demo, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    scope = {"__name__": "snippet"}
    try:
        for kind, text in blocks(page):
            if named := re.match(r"# file: (\S+)", text):
                Path(named[1]).write_text(text)
            elif kind == "python":
                text = text if torchscript_options() else text.replace(", dynamo=False", "")
                exec(compile(text, page.name, "exec"), scope)
            for line in re.findall(r"^\$ (.*)", text.replace("\\\n", ""), re.MULTILINE) if kind == "console" else ():
                program, *arguments = shlex.split(line, comments=True)
                if program == "bittrue":
                    cli(*arguments, status=int(line.endswith("# exits 1")))
                else:
                    assert program == "pytest"
                    subprocess.run([sys.executable, "-m", program, *arguments], check=True)
    finally:
        for name in ("ai8x", "ai8x_blocks", *(path.stem for path in Path().glob("*.py"))):
            sys.modules.pop(name, None)


@needs_shared
@pytest.mark.skipif(platform.machine() != "x86_64", reason="XNNPACK rounds differently on Arm")
def test_the_readmes_first_example_shows_what_the_command_prints(cli, tmp_path, monkeypatch):
    example = re.search(r"^```text\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    command, *lines = example[1].splitlines()
    monkeypatch.chdir(tmp_path)
    shutil.copy(SHARED / "int8" / "kws.tflite", tmp_path)
    printed = " ".join(cli(*command.removeprefix("$ bittrue ").split(), status=1).out.split())
    shown = [" ".join(line.split()) for line in lines if line != "..."]
    assert shown
    assert [line for line in shown if line not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links(page):
    if page.parent == INDEX.parent and page != INDEX:
        assert f"({page.name})" in INDEX.read_text(), "the index lacks this page"
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
