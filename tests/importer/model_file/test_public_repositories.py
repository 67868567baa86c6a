"""Model files and checkpoints with the faults that those in public repositories have."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bittrue
from bittrue import ai8x

from helpers.common import (
    SHARED,
    assert_same,
    forward,
    needs_shared,
    network_options,
    noise,
    outputs_of,
    randomize,
    use,
)

CASE = ["model.py", "-c", "q.pth.tar", "--sample", "sample.npy"]


def result(cli):
    printed = cli("run", *CASE, "-o", "out.npz")
    return np.load("out.npz")["output0"], printed.err


@pytest.mark.parametrize(
    "lines",
    [
        "import distiller.apputils",
        "import os, distiller as d",
        "from distiller.plots import a, b as c\ndef _show():\n    a(c)",
        "from distiller import *",
        "import torch\nimport torch.distiller",
        "if True:\n    import distiller",
        "from helper import WIDTH",
        "from helper import distiller",
    ],
)
def test_a_missing_import_that_is_not_used(lines, case, cli):
    case("unused-import")
    Path("helper.py").write_text("import distiller\nWIDTH = 4")
    clean = Path("model.py").read_text().partition("\n")[2]
    Path("model.py").write_text(clean)
    expected, _ = result(cli)
    Path("model.py").write_text(f"{lines}\n{clean}")
    before = sys.meta_path[:]
    found, warning = result(cli)
    assert re.search(r"warning: \w+.py:\d: .*'\S*distiller'", warning)
    assert_same([found], [expected])
    assert sys.meta_path == before


@pytest.mark.parametrize(
    ("lines", "use_"),
    [
        ("import distiller", "bias=distiller.FLAG"),
        ("from distiller import FLAG", "bias=FLAG"),
        ("FLAG = True\nfrom distiller import FLAG", "bias=FLAG"),
        ("from distiller import bool", "bias=bool(1)"),
        ("from distiller import *", "bias=FLAG"),
        ("from helper import flag", "bias=flag()"),
        ("import distiller\nclass Base(distiller.Base): ...", "bias=True"),
        (
            "import distiller\ndef _late(layer, x):\n    return distiller.f(x)",
            "bias=True).apply(lambda x: x.register_forward_pre_hook(_late)",
        ),
    ],
)
def test_any_use_of_it_is_the_error(lines, use_, case, cli):
    case("unused-import")
    Path("helper.py").write_text("import distiller\ndef flag():\n    return distiller.FLAG")
    factory = f"def net(pretrained=False):\n    return ai8x.Conv2d(3, 4, 3, {use_})"
    Path("model.py").write_text(f"import ai8x\n{lines}\n{factory}")
    assert re.search("No module named 'distiller'.* Install", cli("inspect", "model.py", *CASE[3:], status=2).err)


def test_a_file_that_copes_with_a_missing_import_is_left_to_do_so(case, cli):
    case("unused-import")
    fallback = "try:\n    from distiller import BIAS\nexcept ImportError:\n    BIAS = True\n"
    Path("model.py").write_text(fallback + Path("model.py").read_text().partition("\n")[2].replace("=True", "=BIAS"))
    assert result(cli)[1] == ""


@needs_shared
@pytest.mark.parametrize("name", ["ssd", "unet"])
def test_the_classes_of_a_detector_and_of_a_u_net(name):
    folder = SHARED / "networks" / name
    expected = np.load(folder / "expected.npz")
    x = expected["input"][:1]
    model = bittrue.load(folder / "model.py", folder / "quantized.pth.tar", x, device=network_options(name)["device"])
    assert_same(bittrue.Simulator(model, x).run(x), [y[:1] for y in outputs_of(expected)])


SIZED = """
import ai8x
from torch import nn

class Net(nn.Sequential):
    def __init__(self, {signature}, **_):
        super().__init__(ai8x.Conv2d(3, {hidden}, 1), ai8x.Conv2d({hidden}, {outputs}, 1))

def net(pretrained=False, {required}**kwargs):
    return Net({required}**kwargs)
"""


def sized(signature, hidden, outputs, required=""):
    Path("model.py").write_text(SIZED.format(signature=signature, hidden=hidden, outputs=outputs, required=required))
    use()
    model, x = randomize(torch.nn.Sequential(ai8x.Conv2d(3, 12, 1), ai8x.Conv2d(12, 28, 1))), noise(1, 3, 2, 2)
    torch.save(model.state_dict(), "q.pth.tar")
    np.save("sample.npy", x[0])
    return forward(model, x)


@pytest.mark.parametrize(
    ("signature", "hidden", "outputs", "required", "told"),
    [
        ("num_classes=10", "12", "4 * (num_classes + 5)", "", ""),
        ("num_classes=10, boxes=4", "12", "boxes * num_classes", "", ""),
        ("num_classes=10, width=8, seed=3", "3 * width", "2 * num_classes", "", "width=4"),
        ("width", "width", "28", "width, ", "width=12"),
    ],
)
def test_arguments_that_the_shapes_decide(signature, hidden, outputs, required, told, demo, cli):
    expected = sized(signature, hidden, outputs, required)
    Path("model.py").write_text(
        Path("model.py").read_text().replace("pretrained=False, width", "width, pretrained=False")
    )
    found, warning = result(cli)
    assert_same([found], expected)
    assert told in warning if told else not warning


def test_arguments_that_they_do_not_decide(demo, cli):
    sized("a=2, b=3", "a * b", "28")
    assert "--arg" in cli("inspect", *CASE, status=2).err
    cli("inspect", *CASE, "--arg", "a=3")


def test_the_unused_set_may_be_of_another_network(demo, cli):
    cli("run", *demo, "-o", "clean.npz")
    state = torch.load("quantized.pth.tar")["state_dict"]
    other = {**state, "stem.op.weight": torch.full((2, 2), 0.5), "fc.op.bias": torch.tensor([float("nan")])}
    torch.save({**{f"module.{key}": x for key, x in state.items()}, **other}, "quantized.pth.tar")
    assert "two sets" in cli("run", *demo, "-o", "out.npz").err
    assert_same([np.load("out.npz")["output0"]], [np.load("clean.npz")["output0"]])


def test_a_folded_checkpoint_in_the_users_own_script(case):
    case("folded-checkpoint-own-script")
    error = subprocess.run([sys.executable, "load.py"], capture_output=True, text=True).stderr.rpartition("Error(s)")[2]
    assert "Call ai8x.fuse_bn_layers(model) before" in error
    use(simulate=False)
    model, state = (
        torch.nn.Sequential(ai8x.FusedConv2dBNReLU(3, 4, 3, padding=1)),
        torch.load("q.pth.tar")["state_dict"],
    )
    with pytest.warns(bittrue.BittrueWarning, match="fuse_bn_layers"):
        assert "0.bn.running_var" in model.load_state_dict(state, strict=False).missing_keys
    ai8x.fuse_bn_layers(model)
    model.load_state_dict(state)


def test_checkpoints_have_what_the_code_generator_asks_for(demo, cli):
    def written(name):
        content = torch.load(name)
        return content["epoch"], content["arch"]

    assert written("quantized.pth.tar") == (0, "digits")
    assert np.load("sample.npy").dtype == np.int64
    trained = torch.load("trained.pth.tar")
    torch.save({**trained, "epoch": 7}, "with-epoch.pt")
    torch.save(trained["state_dict"], "bare.pt")
    for arguments, expected in [
        (["with-epoch.pt"], (7, "digits")),
        (["bare.pt", "--arch", "mine"], (0, "mine")),
        (["bare.pt", "--model", "model.py", "--sample", "sample.npy"], (0, "digits")),
        (["bare.pt"], (0, "network")),
    ]:
        assert expected[1] in cli("quantize", *arguments, "-o", "q.pth.tar").out
        assert written("q.pth.tar") == expected
    assert result(cli)[1] == ""  # an arch that was made up names no factory
