"""`convert` keeps a sensor's integers, and a converted model reads pixels through its sensor."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import bittrue

from helpers.data_files import save_by_class

DEVICES = ["MAX78000", "tflite-micro"]
MEAN = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1)
DEVIATION = np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1)
PREPARED = {
    "x/255": lambda pixels: pixels.astype(np.float32) / 255,
    "x/127.5-1": lambda pixels: pixels / 127.5 - 1,
    "x": lambda pixels: pixels.astype(np.float32),
    "(x/255-[0.485,0.456,0.406])/[0.229,0.224,0.225]": lambda pixels: (pixels / 255 - MEAN) / DEVIATION,
}
UNIT, SIGNED, RAW, NORMALIZED = PREPARED
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 3, 6, 6)).astype(np.uint8)
EVERY_PIXEL = np.arange(256, dtype=np.uint8).reshape(-1, 1, 1, 1) + np.zeros_like(PIXELS[0])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def worst_error(model, result, real):
    """Of any output value, as a share of the outputs' range. A wrong border shows here, and hardly in a mean."""
    with torch.no_grad():
        expected = model(torch.tensor(real).float())
        return float((result.predict(real)[0] - expected).abs().max() / (expected.max() - expected.min()))


def in_own_layout(pixels, device):
    return pixels if device != "tflite-micro" else np.moveaxis(pixels, 1, -1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("formula", PREPARED)
def test_the_input_is_the_pixel_less_128(formula, device):
    prepare = PREPARED[formula]
    model = nn.Conv2d(3, 4, 3, padding=1)
    result = bittrue.convert(model, [prepare(PIXELS)], device)
    expected = in_own_layout(EVERY_PIXEL.astype(int) - 128, device)
    assert np.array_equal(result.encode(prepare(EVERY_PIXEL)), expected)
    assert np.array_equal(result.encode(EVERY_PIXEL), expected)
    assert worst_error(model, result, prepare(PIXELS)) < 0.015


FIRST_LAYERS = {
    "no padding, no bias": lambda: nn.Conv2d(3, 4, 3, bias=False),
    "stride": lambda: nn.Conv2d(3, 4, 5, 2, 2),
    "pooling": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(3, 4, 3, padding=1)),
    "average": lambda: nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(3, 4, 1)),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(108, 4)),
    "groups": lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3),
    "transposed": lambda: nn.ConvTranspose2d(3, 4, 3, 2, 1, 1),
    "one dimension": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 4, 3, padding=1)),
    "residual": lambda: Calling(lambda x, conv: conv(x) + x, nn.Conv2d(3, 3, 3, padding=1)),
    "own padding": lambda: Calling(lambda x, conv: conv(functional.pad(x, (0, 1, 2, 0))), nn.Conv2d(3, 4, 3)),
    "own normalization": lambda: Calling(lambda x, conv: conv(0.3 - 2 * x), nn.Conv2d(3, 4, 3, padding=1)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first", FIRST_LAYERS)
def test_any_first_layer_takes_the_integers(first, device):
    real = PREPARED[NORMALIZED](PIXELS)
    model = FIRST_LAYERS[first]()
    result = bittrue.convert(model, [real], device)
    assert result.inputs[0].sensor_shift == -128
    assert worst_error(model, result, real) < 0.025


@pytest.mark.parametrize("device", DEVICES)
def test_channels_may_come_last(device):
    pixels = np.moveaxis(PIXELS, 1, -1)
    real = np.moveaxis(PREPARED[NORMALIZED](PIXELS), 1, -1)
    model = Calling(lambda x, conv: conv(x.permute(0, 3, 1, 2)), nn.Conv2d(3, 4, 3, padding=1))
    for calibration, sensor in ((real, None), (pixels, NORMALIZED)):
        result = bittrue.convert(model, [calibration], device, sensor=sensor)
        assert np.array_equal(result.encode(real), in_own_layout(PIXELS.astype(int) - 128, device))
        assert worst_error(model, result, real) < 0.015


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_the_constant_channel_is_exact_at_any_weight_bits(bits):
    real = PREPARED[UNIT](PIXELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bittrue.conversion.poor_results.warn", lambda text: None)
        result = bittrue.convert(nn.Conv2d(3, 4, 3, padding=1), [real], weight_bits=bits)
    widened = bittrue.Simulator(result.model).layers(result.encode(EVERY_PIXEL))["x_widened"]
    assert np.array_equal(widened[:, :3], EVERY_PIXEL.astype(int) - 128)
    assert (widened[:, 3] == -128).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "words"),
    [(FIRST_LAYERS["own normalization"], "encode pads its input to 3x8x8"), (FIRST_LAYERS["transposed"], "not kept")],
)
def test_a_network_with_no_layer_to_spare_still_fits(first, words):
    copies = [nn.Conv2d(4, 4, 1, bias=False) for _ in range(31)]
    for layer in copies:
        nn.init.dirac_(layer.weight)
    model = nn.Sequential(first(), *copies)
    real = PREPARED[UNIT](PIXELS)
    result = bittrue.convert(model, [real])
    assert any(words in line for line in result.rewrites)
    assert worst_error(model, result, real) < 0.05
    assert torch.equal(result.encode(PIXELS), result.encode(real))
    result.save("net", real)
    assert Path("net/network.yaml").exists()


@pytest.mark.parametrize(
    "real",
    [PIXELS // 128, PIXELS // 17 / 15, (PIXELS % 200) / 255, np.random.default_rng(0).uniform(size=PIXELS.shape)],
    ids=["two levels", "a coarser grid", "dark", "no grid"],
)
def test_other_data_shows_no_sensor(real):
    result = bittrue.convert(nn.Conv2d(3, 4, 1), [real.astype(np.float32)], "tflite-micro")
    assert result.inputs[0].sensor is None
    with pytest.raises(bittrue.BittrueError, match="sensor='x/255'"):
        result.encode(PIXELS)


@pytest.mark.parametrize("device", DEVICES)
def test_a_stated_sensor_serves_data_that_does_not_show_it(device):
    dark = PIXELS % 200
    blurred = (dark[:12] / 255 + 0.37 * dark[12:] / 255) / 1.37
    for calibration in (dark, dark / 255, dark.astype(np.float32), blurred):
        result = bittrue.convert(nn.Conv2d(3, 4, 1), [calibration], device, sensor="x / 255")
        assert np.array_equal(result.encode(EVERY_PIXEL / 255), in_own_layout(EVERY_PIXEL.astype(int) - 128, device))
    assert bittrue.convert(nn.Conv2d(3, 4, 1), [PIXELS / 255], device, sensor="none").inputs[0].sensor is None


@pytest.mark.parametrize(
    ("calibration", "sensor", "words"),
    [
        (PIXELS / 127.5 - 1, "x/255", "outside uint8. The calibration itself shows"),
        (PIXELS / 255, "x/127.5-1", "no whole numbers"),
        (PIXELS / 255, "x", "hardly any of uint8"),
        (PIXELS.astype(int) * 2, "x/255", "int16:x/255"),
        (PIXELS, "x/[1,2]", "2 channels"),
        (PIXELS, "x*x", "does more than scale"),
        (PIXELS, "1-x/255", "grow with x"),
        (PIXELS, "x/0", "finite"),
        (PIXELS, "open('f')", "neither x nor a number"),
        (PIXELS, "x/", "no arithmetic"),
        (PIXELS, "float:x", "ahead of the colon"),
        (PIXELS, ["x", "x"], "once for each input"),
        (PIXELS, 255, "as text"),
    ],
)
def test_a_wrong_statement_is_refused(calibration, sensor, words):
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.convert(nn.Conv2d(3, 4, 1), [calibration], sensor=sensor)


def test_a_microphone_is_recorded_though_its_integers_are_too_wide_to_keep():
    sound = np.random.default_rng(0).integers(-9000, 9000, (24, 1, 32)).astype(np.int16)
    for bits in (8, 16):
        result = bittrue.convert(nn.Conv1d(1, 2, 3), [sound], "tflite-micro", activation_bits=bits, sensor="x/32768")
        assert torch.equal(result.encode(sound), result.encode(sound / 32768))


def test_integers_of_both_the_sensors_and_the_models_type_are_refused(cli):
    sound = np.random.default_rng(0).integers(-900, 900, (24, 32)).astype(np.int16)
    result = bittrue.convert(nn.Linear(32, 2), [sound], "tflite-micro", activation_bits=16, sensor="x/1000")
    result.save("net")
    np.save("sound.npy", sound)
    assert "--input-range sensor" in cli("run", "net", "--inputs", "sound.npy", "-o", "out.npz", status=2).err
    (expected,) = bittrue.Simulator("net").run(result.encode(sound / 1000))
    assert np.array_equal(output_of(cli, "--inputs", "sound.npy", "--input-range", "sensor"), expected)
    batches = [(sound, expected.argmax(1))]
    with pytest.raises(bittrue.BittrueError, match="input_range='real'"):
        bittrue.evaluate("net", None, batches)
    assert bittrue.evaluate("net", None, batches, input_range="real").top1 == 1


def output_of(cli, *words):
    cli("run", "net", *words, "-o", "out.npz")
    return np.load("out.npz")["output0"]


@pytest.mark.parametrize("device", DEVICES)
def test_from_a_folder_of_images_to_a_score(device, cli):
    dark = PIXELS // 2  # so that nothing but their type tells them from the model's integers
    Path("plain.py").write_text(
        "from torch import nn\n"
        "def plain():\n    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Flatten(), nn.Linear(144, 2))\n"
    )
    torch.save(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Flatten(), nn.Linear(144, 2)).state_dict(), "plain.pt")
    labels = np.arange(24) // 12
    save_by_class("images", dark, labels, ["a", "b"])
    convert = ["convert", "plain.py", "-c", "plain.pt", "--device", device, "-o", "net", "--calibration"]
    assert "The input is x - 128" in cli(*convert, "images", "--sensor", "x/255").out

    simulator = bittrue.Simulator("net")
    (expected,) = simulator.run(in_own_layout(dark.astype(int) - 128, device))
    np.save("pixels.npy", dark)
    np.save("real.npy", dark / 255)
    np.save("numbers.npy", dark.astype(np.float32))
    for data in (["images"], ["pixels.npy"], ["real.npy"], ["numbers.npy", "--input-range", "sensor"]):
        assert np.array_equal(output_of(cli, "--inputs", *data), expected), data
    assert np.array_equal(output_of(cli, "--inputs", "images", "--input-range", "uint8"), expected)
    refusal = cli("run", "net", "--inputs", "numbers.npy", "-o", "out.npz", status=2).err
    assert all(f"--input-range {name}" in refusal for name in ("sensor", "real", "chip"))
    np.save("one.npy", dark[0].astype(np.int64))
    assert "--input-range sensor" in cli("run", "net", "--inputs", "one.npy", "-o", "out.npz", status=2).err
    np.save("hwc.npy", np.moveaxis(dark, 1, -1))
    assert "--layout hwc" in cli("run", "net", "--inputs", "hwc.npy", "-o", "out.npz", status=2).err
    with pytest.raises(bittrue.BittrueError, match="uint8"):
        simulator.run(in_own_layout(dark, device))
    with pytest.raises(bittrue.BittrueError, match="Give the first as uint8"):
        simulator.encoding.encode(dark.astype(int))

    top1 = (expected.argmax(1) == labels).mean()
    cli("evaluate", "net", "--inputs", "images", "--float", "plain.pt", "--float-model", "plain.py", "--json", "s.json")
    score = json.loads(Path("s.json").read_text())
    assert score["top1"] == top1 == pytest.approx(score["float_metrics"]["top1"], abs=0.05)
    assert bittrue.evaluate("net", None, [(dark, labels)]).top1 == bittrue.evaluate("net", None, "images").top1 == top1
    if device == "MAX78000":
        cli("diff", "net")
        assert np.array_equal(np.load("net/sample.npy"), dark[0].astype(int) - 128)

    # Calibrated on floats that show no sensor, the model cannot know what pixels stand for.
    cli(*convert, "real.npy")
    for data in (["images"], ["images", "--input-range", "uint8"], ["pixels.npy"]):
        assert "--input-range real" in cli("run", "net", "--inputs", *data, "-o", "out.npz", status=2).err


def test_the_noise_by_layer_is_the_same_from_encoded_data():
    real = PREPARED[NORMALIZED](PIXELS).astype(np.float32)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1))
    result = bittrue.convert(model, [real], "tflite-micro")
    from_real, from_encoded = (bittrue.sensitivity(model, result, [x]).layers[0] for x in (real, result.encode(real)))
    assert from_real.output_sqnr == pytest.approx(from_encoded.output_sqnr, abs=0.1)
    assert from_real.output_sqnr > 30


@pytest.mark.filterwarnings("ignore")
def test_a_learned_scale_comes_first():
    real = torch.tensor(PREPARED[SIGNED](PIXELS)).float()
    quantizer = torch.ao.quantization.FakeQuantize()
    quantizer.disable_observer()
    quantizer.scale.fill_(0.02)
    quantizer.zero_point.fill_(131)
    model = nn.Sequential(quantizer, nn.Conv2d(3, 4, 1))
    result = bittrue.convert(model, [real], "tflite-micro")
    (encoding,) = result.inputs
    assert (encoding.scale, encoding.zero_point) == (pytest.approx(0.02), 3)
    assert any("a scale of its own" in line for line in result.rewrites)
    assert torch.equal(result.encode(PIXELS), result.encode(encoding.real(PIXELS)))
