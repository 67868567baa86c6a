"""Every command gives the same result for data in any format as for its `.npy` file."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue.simulator.golden import store

from helpers import int8_files
from helpers.common import torch_export
from helpers.data_files import save_by_class, save_image, save_sound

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
    assert "9 class j" in cli("evaluate", *DIGITS, "--inputs", "images", *PIXELS).out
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
    assert "set.csv:p0..p63" in refusal("set.csv", "--sample", "sample.npy")
    assert "--input-shape" in cli("inspect", *DIGITS, "--sample", "set.csv:2..65", status=2).err
    assert "Add --labels" in refusal("set.npz:x")
    assert "--classes is for names" in refusal("set.npz", "--classes", "a,b")
    assert "mse needs numbers" in refusal("images", *PIXELS, "--metric", "mse")
    Path("sets.py").write_text("import numpy\nx = numpy.zeros((2, 1, 8, 8))\nparts = x, (x[:, 0, 0, 0], x)")
    assert "labels of 2 parts" in refusal("sets.py:parts")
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


def test_no_report_replaces_the_file_of_classes(cli, digits):
    Path("classes.txt").write_text("\n".join(NAMES))
    arguments = ["--inputs", "images", *PIXELS, "--classes", "classes.txt", "--json", "classes.txt", "--force"]
    assert "named twice" in cli("evaluate", *DIGITS, *arguments, status=2).err
    assert Path("classes.txt").read_text().splitlines() == NAMES


@pytest.mark.parametrize("count", [40, 200])
def test_a_golden_set_draws_on_all_of_sorted_data(cli, tmp_path, monkeypatch, count):
    monkeypatch.chdir(tmp_path)
    Path("net.tflite").write_bytes(int8_files.small_network(0, "int8", ["CONV_2D"]))
    x = np.zeros((count, 7, 6, 3), np.int8)
    x[count // 2 :, 0, 0, 0] = 1  # two classes that differ too little for either to be the better vector
    np.save("x.npy", x)
    cli("golden", "record", "net.tflite", "--inputs", "x.npy", "-o", "set")
    golden = store.read(Path("set"))
    is_users = np.array(golden.manifest["vectors"]) == "user"
    assert set(golden.inputs[0][is_users, 0, 0, 0]) == {0, 1}


def test_samples_from_a_list_or_a_generator(cli, digits):
    Path("sets.py").write_text(
        "import numpy as np\nx, y = np.load('set.npz').values()\n"
        "pairs = list(zip(x, y.tolist()))\ngenerated = zip(x, y)\nunlabelled = iter(x)\n"
    )
    expected = result(cli, *DIGITS, "--inputs", "set.npz")
    assert result(cli, *DIGITS, "--inputs", "sets.py:pairs") == expected
    assert result(cli, *DIGITS, "--inputs", "sets.py:generated") == expected
    unlabelled = ["--inputs", "sets.py:unlabelled", "--input-shape", "1,8,8"]
    assert "x[None]" in cli("run", *DIGITS, *unlabelled, "-o", "out.npz", status=2).err

    Path("batches").mkdir()
    for index in range(2):
        np.save(f"batches/{index}.npy", digits[0][:3])
    batches = ["--inputs", "batches", "--input-shape", "1,8,8"]
    assert "Leave out its batch axis" in cli("run", *DIGITS, *batches, "-o", "out.npz", status=2).err


def test_names_that_are_saved_as_objects(cli, digits):
    names = np.array(NAMES, object)[digits[1]]
    np.save("names.npy", names)
    arguments = [*DIGITS, "--inputs", "set.npz", "--labels", "names.npy"]
    assert "astype(str)" in cli("evaluate", *arguments, status=2).err
    np.save("names.npy", names.astype(str))
    assert result(cli, *arguments) == result(cli, *DIGITS, "--inputs", "set.npz")


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_a_table_of_the_integers_that_the_float_model_takes(cli, tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 3, 4, 4))
    real = pixels.astype(np.float32)
    bittrue.convert(nn.Sequential(nn.Conv2d(3, 2, 3)), [real], device=device).save("net", real)
    np.save("real.npy", real)
    np.savetxt("pixels.csv", pixels.reshape(8, -1), "%d", ",")
    assert np.array_equal(outputs(cli, "net", "--inputs", "pixels.csv"), outputs(cli, "net", "--inputs", "real.npy"))

    for doubtful in (pixels // 2, pixels * 4):  # the first can be encoded, and no camera gives the second
        np.savetxt("other.csv", doubtful.reshape(8, -1), "%d", ",")
        assert "--input-range" in cli("run", "net", "--inputs", "other.csv", "-o", "out.npz", status=2).err


def test_quantize_calibrates_on_images(cli, digits):
    x, y = digits
    np.save("sorted.npy", x[np.argsort(y, kind="stable")])
    model = ["quantize", "trained.pth.tar", "--model", "model.py", "--calibration"]
    cli(*model, "sorted.npy", "-o", "from_array.pth.tar")
    cli(*model, "images", *PIXELS, "--check", "from_array.pth.tar")


class OfIntegers(nn.Module):
    """A float model that takes a sensor's integers as they are."""

    def __init__(self, scale, *layers):
        super().__init__()
        self.scale = scale
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x * self.scale)


RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (12, 3, 6, 5), np.uint8)
SOUND = RNG.integers(-9000, 9000, (12, 1, 16), np.int16)
CLASSES = np.arange(12) // 4


def colour_model():
    return OfIntegers(1 / 255, nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3)).eval()


def sound_model():
    return OfIntegers(1 / 9000, nn.Conv1d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(56, 3)).eval()


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
@pytest.mark.parametrize(
    ("build", "x", "save", "suffix"),
    [(colour_model, COLOUR, save_image, ".png"), (sound_model, SOUND, save_sound, ".wav")],
)
def test_a_folder_from_conversion_to_score(build, x, save, suffix, device, tmp_path):
    save_by_class(tmp_path / "set", x, CLASSES, "abc", save, suffix)
    model = build()
    with pytest.warns(bittrue.BittrueWarning, match="--sensor x"):
        of_folder = bittrue.convert(model, tmp_path / "set", device)
    of_array = bittrue.convert(model, [x], device)
    assert of_folder.to_json() == of_array.to_json()
    found = bittrue.evaluate(of_folder, None, tmp_path / "set")
    assert np.array_equal(found.confusion, bittrue.evaluate(of_array, None, [(x, CLASSES)]).confusion)


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
def test_a_file_of_a_float_model_gives_a_table_its_shape(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = COLOUR.astype(np.float32) / 3
    torch_export(colour_model(), torch.tensor(x), "float.onnx", dynamo=False)
    np.save("x.npy", x)
    np.savetxt("x.csv", x.reshape(12, -1), delimiter=",")
    found = {}
    for name in ("x.npy", "x.csv"):
        cli("convert", "float.onnx", "--calibration", name, "--device", "tflite-micro", "-o", "out")
        found[name] = Path("out/model.tflite").read_bytes(), outputs(cli, "out/model.tflite", "--inputs", name).tolist()
    assert found["x.npy"] == found["x.csv"]


def test_sounds_are_not_taken_for_the_fractions_of_a_float_model(tmp_path):
    save_by_class(tmp_path / "set", SOUND, CLASSES, "abc", save_sound, ".wav")
    converted = bittrue.convert(sound_model().layers, [SOUND / 9000], "tflite-micro")
    for input_range in (None, "real"):
        with pytest.raises(bittrue.BittrueError, match="--sensor"):
            bittrue.evaluate(converted, None, tmp_path / "set", input_range=input_range)


def test_pixels_for_a_file_that_does_not_say_how_it_takes_them(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dark = RNG.integers(0, 128, (1, 7, 6, 3), np.uint8)  # which would fit into int8
    save_image("dark.png", dark[0].transpose(2, 0, 1))
    np.save("dark.npy", dark)
    for dtype in ("int8", "uint8", "float32"):
        Path(f"{dtype}.tflite").write_bytes(int8_files.small_network(0, dtype, ["CONV_2D"]))

    def on_array(dtype, x):
        np.save("x.npy", x.astype(dtype))
        return outputs(cli, f"{dtype}.tflite", "--inputs", "x.npy")

    for name in ("dark.png", "dark.npy"):
        assert "--input-range uint8" in cli("run", "int8.tflite", "--inputs", name, "-o", "out.npz", status=2).err
        assert np.array_equal(outputs(cli, "int8.tflite", "--inputs", name, *PIXELS), on_array("int8", dark - 128.0))
    as_real = cli("run", "int8.tflite", "--inputs", "dark.png", "--input-range", "real", "-o", "out.npz", status=2)
    assert "outside the range" in as_real.err
    assert np.array_equal(outputs(cli, "uint8.tflite", "--inputs", "dark.png"), on_array("uint8", dark))
    as_floats = ["float32.tflite", "--inputs", "dark.png"]
    assert "--input-range real" in cli("run", *as_floats, "-o", "out.npz", status=2).err
    assert np.array_equal(outputs(cli, *as_floats, "--input-range", "real"), on_array("float32", dark))


def test_tables_images_and_sounds_need_no_torch(tmp_path):
    (tmp_path / "net.tflite").write_bytes(int8_files.small_network(0, "uint8", ["CONV_2D"]))
    save_by_class(tmp_path / "set", np.ones((2, 3, 7, 6), np.uint8), [0, 1], "ab")
    np.savetxt(tmp_path / "x.csv", np.ones((2, 126)), delimiter=",")
    save_sound(tmp_path / "x.wav", SOUND[0])
    program = (
        "import sys; from bittrue.cli import main\n"
        "command = 'run net.tflite -o out.npz --input-range chip --inputs'.split()\n"
        "found = [main([*command, x]) for x in ('set', 'x.csv', 'x.wav')]\n"
        "assert found == [0, 0, 2] and 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path, check=True)
    assert "a sound of 16 frames" in done.stderr
