"""The manual's snippets run, in the folder that `bittrue demo -o` writes, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from bittrue.precision.torch_versions import torchscript_options

from helpers.common import ROOT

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert page.name == "README.md" or f"({page.relative_to(ROOT).as_posix()})" in PAGES[0].read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
