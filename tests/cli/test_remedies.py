"""Each message that names a command or an option is followed, and the advice has to work."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import SHARED, Net, assert_same, bits, forward, needs_shared, noise, randomize, use

CASE = ["model.py", "-c", "q.pth.tar", "--sample", "sample.npy"]


def advice(message, pattern):
    """The words of the first piece of advice of this form."""
    found = re.search(pattern, message)
    assert found, message
    return shlex.split(found[0].rstrip(".,"))


def model_file(body, shape, device=85):
    """Writes model.py and q.pth.tar for `nn.Sequential(body)`, and a sample. Gives the module."""
    Path("model.py").write_text(f"import ai8x\nfrom torch import nn\n\ndef net():\n    return nn.Sequential({body})\n")
    use(device)
    model = randomize(eval(f"nn.Sequential({body})", {"ai8x": ai8x, "nn": nn}))
    torch.save({"state_dict": model.state_dict()}, "q.pth.tar")
    np.save("sample.npy", noise(*shape))
    return model


def result(cli, *arguments):
    cli("run", *arguments, "-o", "out.npz")
    return np.load("out.npz")["output0"]


def test_an_image_in_0_to_1(cli, case):
    case("zero-to-one-advice")
    arguments = [*CASE[:4], "zero-one.npy"]
    message = cli("run", *arguments, "-o", "out.npz", status=2).err
    assert result(cli, *arguments, *advice(message, r"--input-range \w+")).tolist() == [[-7769, 10458, -9773]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_range_normalize_is_the_training_transform(dtype):
    from bittrue.files.values import to_chip

    edges = np.arange(513) / 512
    x = np.concatenate([np.arange(256) / 255, edges, edges + 1e-8, edges - 1e-8]).clip(0, 1).astype(dtype)
    expected = ai8x.normalize(type("Arguments", (), {"act_mode_8bit": True}))(torch.tensor(x))
    assert_same([to_chip(x, "normalize")], [expected.numpy()])


@pytest.mark.parametrize(
    ("convert", "pattern"),
    [
        (lambda x: x / 128, r"--input-range \w+"),
        (lambda x: x / 256 + 0.5, r"--input-range \w+"),
        (lambda x: (x + 128).astype(np.uint8), r"--input-range \w+"),
        (lambda x: x.transpose(0, 2, 3, 1), r"--layout \w+"),
    ],
)
@pytest.mark.parametrize("sample", [True, False])
def test_inputs_in_another_form_than_the_sample(convert, pattern, sample, cli, demo):
    arguments = [*(demo if sample else demo[:3]), "--inputs"]
    expected = result(cli, *arguments, "inputs.npy")
    np.save("other.npy", convert(np.load("inputs.npy").astype(int)))
    message = cli("run", *arguments, "other.npy", "-o", "x.npz", status=2).err
    assert_same([result(cli, *arguments, "other.npy", *advice(message, pattern))], [expected])


@pytest.mark.parametrize("option", ["--sample", "--inputs"])
@pytest.mark.parametrize("first", ["", "nn.Flatten(), "])
def test_vectors_for_a_linear_layer_are_a_batch(option, first, cli, demo):
    model = model_file(f"{first}ai8x.Linear(8, 3)", (6, 8))
    assert_same([result(cli, *CASE[:3], option, "sample.npy")], forward(model, np.load("sample.npy")))
    cli("inspect", *CASE)


def test_a_sample_that_reads_in_two_ways_names_both(cli, demo):
    model = model_file("nn.Flatten(), nn.Unflatten(1, (1, -1)), ai8x.Conv1d(1, 2, 3)", (6, 8))
    x, message = np.load("sample.npy"), cli("run", *CASE, "-o", "x.npz", status=2).err
    one, batch = (found.split() for found in re.findall(r"--input-shape [\d,]+", message))
    assert_same([result(cli, *CASE, *one)], forward(model, x[None]))
    assert_same([result(cli, *CASE, *batch)], forward(model, x))


@pytest.mark.parametrize("name", ["net.yaml", "net.pth.tar", "net.h", "net.JSON"])
def test_an_export_under_another_formats_name(name, cli, demo):
    message = cli("export", *demo, "-o", name, status=2).err
    assert not Path(name).exists()
    cli("export", *demo, "-o", advice(message, r"net\S*\.onnx")[0])


def test_other_outputs_under_another_formats_name(cli, demo):
    assert "out.npz" in cli("run", *demo, "-o", "out.csv").err
    assert "q.pth.tar" in cli("quantize", "trained.pth.tar", "-o", "q.onnx").err


@pytest.mark.parametrize("mode", ["full", "simplified", "integer"])
def test_an_export_that_the_device_cannot_run(mode, cli, demo):
    model_file("ai8x.Conv2d(3, 4, 3, stride=2), ai8x.Conv2d(4, 4, 1, stride=2)", (3, 8, 8))
    message = cli("export", *CASE, "--mode", mode, "-o", "net.onnx").err
    assert re.search("MAX78000 cannot run.*0: stride: 2", message)
    assert "1: stride: 2" in cli(advice(message, r"bittrue \w+")[1], *CASE, status=1).out


def test_the_device(cli, demo):
    model = model_file("ai8x.DepthwiseConv2d(4, 4, 3)", (4, 5, 5), device=87)
    options = advice(cli("run", *CASE, "-o", "x.npz", status=2).err, r"--device \w+")
    assert_same([result(cli, *CASE, *options)], forward(model, np.load("sample.npy")[None]))


def test_missing_arguments_are_asked_for_one_after_the_other(cli, demo):
    Path("model.py").write_text(Path("model.py").read_text().replace("def digits(", "def digits(*, size, "))
    values = {"FILE": "quantized.pth.tar", "X.npy": "sample.npy", "size=VALUE": "size=3"}
    arguments = ["model.py"]
    for _ in values:
        option, value = advice(cli("run", *arguments, "-o", "x.npz", status=2).err, r"(-c|--\w+) [\w.=]+")
        arguments += [option, values[value]]
    assert result(cli, *arguments).shape == (1, 10)


def test_a_factory_is_suggested(cli, demo):
    torch.save(torch.load("quantized.pth.tar")["state_dict"], "quantized.pth.tar")
    Path("model.py").write_text(Path("model.py").read_text() + "\n\ndef other():\n    pass\n")
    cli("run", *advice(cli("run", *demo, "-o", "x.npz", status=2).err, r"model.py:\w+"), *demo[1:], "-o", "x.npz")


@pytest.mark.parametrize("pattern", [r"--model \S+ --sample \S+", r"--bn-eps \S+ --transposed \S+"])
def test_batch_normalization_that_is_not_folded(pattern, cli, demo):
    use(simulate=False)
    exec(Path("model.py").read_text().replace("import ai8x", ""), scope := {"ai8x": ai8x})
    torch.save({"state_dict": scope["digits"]().state_dict()}, "float.pth.tar")
    words = advice(cli("quantize", "float.pth.tar", "-o", "q.pth.tar", status=2).err, pattern)
    options = [{"MODEL.py": "model.py", "X.npy": "sample.npy"}.get(word, word) for word in words]
    cli("quantize", "float.pth.tar", "-o", "q.pth.tar", *options)
    cli("compare", *CASE)
    cli("quantize", "float.pth.tar", "--check", "q.pth.tar", *options)


def test_options_that_go_together(cli, demo):
    arguments = ["quantize", "trained.pth.tar", "-o", "q.pth.tar", "--scale", "0.5"]
    cli(*arguments, *advice(cli(*arguments, status=2).err, r"--clip-method \w+"))
    for option in ("--remove-clamp", "--channels-last"):
        arguments = ["export", *demo, option, "-o", "net"]
        cli(*arguments, "--mode", advice(cli(*arguments, status=2).err, r"with mode '\w+'")[2])


def test_a_checkpoint_without_qat_points_to_calibration(cli, case):
    case("quantize-without-qat")
    assert "bittrue.prepare_qat" in cli("quantize", "float.pth.tar", "-o", "out.pth.tar").err
    use(simulate=False)
    exec(Path("model.py").read_text().replace("import ai8x", ""), scope := {"ai8x": ai8x})
    model = scope["net"]()
    model.load_state_dict(torch.load("float.pth.tar")["state_dict"])
    bittrue.prepare_qat(model, [noise(16, 3, 4, 4) / 128], {})
    torch.save({"state_dict": model.state_dict()}, "calibrated.pth.tar")
    assert cli("quantize", "calibrated.pth.tar", "-o", "out.pth.tar").err == ""


def test_a_plain_layer_among_chip_layers_is_named_and_converts(cli, case):
    case("mixed-plain-layer")
    message = cli("quantize", "float.pth.tar", "-o", "out.pth.tar").err
    assert re.search("1: a plain torch layer.*bittrue convert", message)
    assert re.search(r"1 \(nn.Conv1d\).*convert", cli("run", *CASE, "-o", "x.npz", status=2).err)
    options = ["--calibration", "cal.npy", "-o", "converted"]
    assert "trained one" in cli("convert", "model.py", "-c", "q.pth.tar", *options, status=2).err
    printed = cli("convert", "model.py", "-c", "float.pth.tar", *options).out
    cli("compare", *shlex.split(printed.partition("take it as: ")[2]))
    assert float(re.search(r"signal to noise ([\d.]+) dB", printed)[1]) > 25


@pytest.mark.parametrize("aware", [False, True])
def test_a_mixed_model_converts_to_what_it_computes(aware):
    use(simulate=False)
    layers = {"a": ai8x.FusedMaxPoolConv2dBNReLU(3, 4, 3, padding=1), "plain": nn.Conv2d(4, 4, 1), "add": ai8x.Add()}
    model = Net(
        lambda s, x: s.fc(s.add(s.plain(y := s.a(x)), y).flatten(1)), fc=ai8x.Linear(64, 3, wide=True), **layers
    )
    x = torch.tensor(noise(64, 3, 8, 8)) / 128
    if aware:
        ai8x.fuse_bn_layers(model)
        ai8x.initiate_qat(model, {"weight_bits": 8})
        model.a.assign(activation_threshold=1)
    expected = model.eval()(x).detach()
    assert (bittrue.convert(model, [x]).predict(x)[0] - expected).norm() < 0.05 * expected.norm()


def test_commands_for_the_other_kind_of_model(cli, demo):
    options = ["--calibration", "inputs.npy", "-o", "converted"]
    message = cli("convert", "model.py", "-c", "trained.pth.tar", *options, status=2).err
    cli(advice(message, r"bittrue \w+")[1], "model.py", "-c", "trained.pth.tar", *demo[3:], "-o", "net.onnx")
    Path("plain.py").write_text("from torch import nn\n\ndef net():\n    return nn.Sequential(nn.Conv2d(1, 2, 3))\n")
    torch.save(nn.Sequential(nn.Conv2d(1, 2, 3)).state_dict(), "plain.pt")
    message = cli("quantize", "plain.pt", "-o", "q.pth.tar", status=2).err
    cli(advice(message, r"bittrue \w+")[1], "plain.py", "-c", "plain.pt", *options)


@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
@pytest.mark.parametrize(
    "glue",
    [lambda y: torch.maximum(y, y.flip(1)), lambda y: y if y.sum() > 0 else -y, lambda y: y.sin().mul(99).round()],
)
def test_the_modes_and_engines_that_a_refusal_offers(glue, tmp_path):
    use()
    layers = {name: ai8x.Conv2d(3, 3, 1, **bits()) for name in "ab"}
    model, x = randomize(Net(lambda self, x: self.b(glue(self.a(x))), **layers)), noise(4, 3, 4, 4)
    with pytest.raises(bittrue.BittrueError) as refusal:
        bittrue.export(model, x, tmp_path / "net.onnx", "integer")
    offers = re.findall(r"(mode|engine) '(\w+)'", str(refusal.value))
    assert offers
    for kind, name in offers:
        if kind == "mode":
            assert bittrue.export(model, x, tmp_path / "net.onnx", name).exactness == "unproven"
        else:
            assert_same(bittrue.Simulator(model, x, name).run(x), forward(model, x))


def test_a_description_without_a_checkpoint(cli, demo):
    Path("net.yaml").write_text("layers:\n  - op: linear\n    flatten: true\n")
    arguments = ["inspect", "net.yaml", "--input-shape", "1,8,8"]
    option, value = advice(cli(*arguments, status=2).err, r"--arg \S+")
    assert "640" in cli(*arguments, option, value.replace("=N", "=10")).out


@needs_shared
@pytest.mark.parametrize("engine", ["native", "onnxruntime", "numpy", "torch", "litert"])
def test_what_a_real_board_printed(engine, cli, tmp_path, monkeypatch):
    """A MAX78000 gave these for this sample: Analog-Devices-MSDK/MAX78000_SDK, issue 74."""
    monkeypatch.chdir(tmp_path)
    folder = SHARED / "cases" / "real-board"
    arguments = [folder / "net.yaml", "-c", folder / "q.pth.tar", "--sample", folder / "sample.npy"]
    assert result(cli, *arguments, "--engine", engine).ravel().tolist() == [37303, -37407]
