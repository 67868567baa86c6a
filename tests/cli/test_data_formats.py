"""Every command gives the same result for data in any format as for its `.npy` file."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers.data_files import save_by_class, save_image

DIGITS = ["model.py", "-c", "quantized.pth.tar"]
NAMES = [f"class {letter}" for letter in "abcdefghij"]
PIXELS = ["--input-range", "uint8"]


def result(cli, *arguments):
    cli("evaluate", *arguments, "--json", "result.json")
    return json.loads(Path("result.json").read_text())["confusion"]


def outputs(cli, *arguments):
    cli("run", *arguments, "-o", "out.npz")
    return np.load("out.npz")["output0"]


@pytest.fixture
def digits(demo):
    """70 of the demo's inputs, in several formats."""
    x, y = np.load("inputs.npy")[:70], np.load("labels.npy")[:70].astype(int)
    np.savez("set.npz", x=x, y=y)
    save_by_class("images", (x.astype(int) + 128).astype(np.uint8), y, NAMES)
    header = ",".join(["label", *(f"p{index}" for index in range(64))])
    np.savetxt("set.csv", np.c_[y, x.reshape(70, -1)], "%d", ",", header=header, comments="")
    return x, y


def test_evaluate(cli, digits):
    x, y = digits
    np.savetxt("hot.csv", np.eye(10)[y], "%d", ",")
    Path("names.txt").write_text("".join(f"{NAMES[9 - label]}\n" for label in y))
    Path("classes.txt").write_text("\n".join(reversed(NAMES)))
    torch.save((torch.tensor(x), torch.tensor(y)), "set.pt")
    Path("sets.py").write_text(
        "import torch\nfrom torch.utils.data import *\n"
        "loader = DataLoader(TensorDataset(*torch.load('set.pt')), 9, shuffle=True)"
    )
    expected = result(cli, *DIGITS, "--inputs", "set.npz:x", "--labels", "set.npz:y")
    assert np.trace(expected) > 60
    for arguments in (
        ["images", *PIXELS],
        ["images", "--labels", "images", *PIXELS],
        ["set.csv:p0..p63", "--labels", "set.csv:label", "--input-shape", "1,8,8"],
        ["set.csv:2..65", "--labels", "hot.csv", "--sample", "sample.npy"],
        ["set.pt", "--labels", "names.txt", "--classes", "classes.txt"],
        ["sets.py:loader"],
    ):
        assert result(cli, *DIGITS, "--inputs", *arguments) == expected


def test_refusals(cli, digits):
    def refusal(*arguments):
        return " ".join(cli("evaluate", *DIGITS, "--inputs", *arguments, status=2).err.split())

    assert "--input-range uint8" in refusal("images")
    assert "add --input-shape" in refusal("set.csv:2..65")
    assert "set.csv:2..65" in refusal("set.csv", "--sample", "sample.npy")
    assert "Add --labels" in refusal("set.npz:x")
    assert "--classes is for names" in refusal("set.npz", "--classes", "a,b")
    assert "mse needs numbers" in refusal("images", *PIXELS, "--metric", "mse")
    save_image("large.png", np.zeros((1, 16, 16), np.uint8))
    assert "large.png is an image of 16x16" in refusal("large.png")
    save_image("deep.png", np.ones((1, 8, 8), np.uint16))
    assert "--input-range chip" in refusal("deep.png")

    Path("images", NAMES[3]).rename("elsewhere")
    assert "gives 9 classes" in refusal("images", *PIXELS)
    confusion = np.array(result(cli, *DIGITS, "--inputs", "images", *PIXELS, "--classes", ",".join(NAMES)))
    assert confusion.sum(1).tolist() == np.bincount(digits[1][digits[1] != 3]).tolist()


def test_no_output_replaces_data(cli, digits):
    image = next(Path("images").rglob("*.png"))
    for inputs, output in (("set.npz:x", "set.npz"), ("images", image)):
        refused = cli("run", *DIGITS, "--inputs", inputs, *PIXELS, "-o", output, "--force", status=2)
        assert "named twice" in refused.err


def test_quantize_calibrates_on_images(cli, digits):
    x, y = digits
    np.save("sorted.npy", x[np.argsort(y, kind="stable")])
    model = ["quantize", "trained.pth.tar", "--model", "model.py", "--calibration"]
    cli(*model, "sorted.npy", "-o", "from_array.pth.tar")
    cli(*model, "images", *PIXELS, "--check", "from_array.pth.tar")
