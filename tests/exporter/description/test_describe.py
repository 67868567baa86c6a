"""`bittrue describe` on whole networks, and what it says when one does not fit."""

import json
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch import nn

import bittrue
from bittrue import ai8x

from helpers import published
from helpers.common import NETWORKS, Net, bits, forward, network_arguments, noise, randomize, use
from helpers.generator import generate, needs_generator
from helpers.published import PUBLISHED

PLACING = ["processors", "output_processors", "in_offset", "out_offset", "write_gap", "read_gap", "in_skip"]
PLACING += ["streaming", "data_format", "bias_group", "bias_quadrant"]
needs_shared = pytest.mark.skipif(not PUBLISHED, reason="the shared networks are absent")


def files_in(folder):
    return [folder / "network.yaml", "-c", folder / "quantized.pth.tar", "--sample", folder / "sample.npy"]


def values(path):
    return sorted(x for y in np.load(path).values() for x in y.ravel().tolist())


def describe_shared(name, cli, folder):
    arguments = network_arguments(name)
    cli("describe", *arguments, "-o", folder, "--json", folder.with_suffix(".json"))
    cli("run", *arguments, "-o", folder / "model.npz")
    cli("run", *files_in(folder), "-o", folder / "described.npz")
    assert values(folder / "described.npz") == values(folder / "model.npz")
    cli(
        "diff",
        *arguments,
        "--description",
        folder / "network.yaml",
        "--description-checkpoint",
        folder / "quantized.pth.tar",
    )
    return json.loads(folder.with_suffix(".json").read_text())


@pytest.mark.sampled(every=5)
@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
def test_a_shared_network_is_described(name, cli, tmp_path):
    result = describe_shared(name, cli, tmp_path / "out")
    cli("inspect", *network_arguments(name), "--json", tmp_path / "inspect.json")
    assert json.loads((tmp_path / "inspect.json").read_text())["totals"]["cycles"] == result["cycles"]


@needs_shared
@needs_generator
@pytest.mark.parametrize("name", NETWORKS)
def test_the_generator_builds_a_shared_network(name, cli, tmp_path):
    result = describe_shared(name, cli, folder := tmp_path / "out")
    (verdict,) = generate([(folder, shlex.split(result["command"])[2:])])
    assert verdict["cycles"] == result["cycles"]
    cli("compare", *files_in(folder)[:3], "--against", folder / "firmware")


@needs_shared
@pytest.mark.slow
def test_the_published_descriptions_are_placed_again(cli, tmp_path):
    ratios = []
    for name, known in PUBLISHED.items():
        description = published.content(name)
        if not known["accepted"] or "data_buffer" in description or "-for-kat" in name:
            continue
        description["layers"] = [
            {k: x for k, x in layer.items() if k not in PLACING} for layer in description["layers"]
        ]
        arguments = published.write(name, tmp_path, description)
        cli("describe", *arguments, "-o", tmp_path / "out", "--json", tmp_path / "out.json")
        ratios += (
            [json.loads((tmp_path / "out.json").read_text())["cycles"] / known["cycles"]] if known["cycles"] else []
        )
    assert len(ratios) == 32 and math.prod(ratios) <= 1


def test_the_same_model_gives_the_same_bytes_from_any_file(cli, demo):
    cli("export", *demo, "--mode", "integer", "-o", "model.onnx")
    for folder, arguments in ("a", demo), ("b", demo), ("a", demo), ("c", ["model.onnx", *demo[3:]]):
        cli("describe", *arguments, "-o", folder)
    a, b, c = ({x.name: x.read_bytes() for x in Path(folder).iterdir()} for folder in "abc")
    assert a == b == c
    assert sorted(a) == [".bittrue-describe.json", "network.yaml", "quantized.pth.tar", "sample.npy"]
    assert [x["name"] for x in yaml.safe_load(a["network.yaml"])["layers"]][:2] == ["conv1", "conv2"]


def test_no_file_of_the_users_is_replaced(cli, demo):
    before = Path("quantized.pth.tar").read_bytes()
    assert "would be overwritten" in cli("describe", *demo, "-o", ".", status=2).err
    cli("describe", *demo, "-o", "edited")
    Path("edited/network.yaml").write_text(Path("edited/network.yaml").read_text().replace("ReLU", "None"))
    assert "would be overwritten" in cli("describe", *demo, "-o", "edited", status=2).err
    Path("mine").mkdir()
    Path("mine/network.yaml").write_text("layers: []")
    assert "would be overwritten" in cli("describe", *demo, "-o", "mine", status=2).err
    assert Path("quantized.pth.tar").read_bytes() == before and Path("mine/network.yaml").read_text() == "layers: []"


@pytest.mark.parametrize("name", ["processor-count", "output-overwrites-input"])
def test_a_wrong_placement_is_replaced(name, cli, case):
    case(name)
    assert not cli("describe", "net.yaml", "-c", "q.pth.tar", "--sample", "sample.npy", "-o", "out").err
    cli("inspect", *files_in(Path("out")))


def conv(inputs, outputs, kernel=1, **more):
    return ai8x.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **more)


def pair(function, first, second, last):
    return Net(function, a=conv(*first), b=conv(*second), c=conv(*last))


def summed():
    return Net(lambda s, x: s.join(s.a(x), s.b(x)), a=conv(64, 64), b=conv(64, 64), join=ai8x.Add())


@pytest.mark.slow
def test_each_way_in_is_used_only_where_needed(tmp_path):
    use()
    for side, channels, wanted in (32, 3, []), (88, 64, ["--overlap-data"]), (128, 3, ["CHW"]), (200, 3, ["--fifo"]):
        pooling = {"pooling": "Max", "pool_size": 4, "pool_stride": 4} if side > 100 else {}
        model = randomize(nn.Sequential(conv(channels, 64, 3, **pooling), conv(64, 64, 3)))
        result = bittrue.describe(model, noise(1, channels, side, side), tmp_path)
        assert result.options + ["CHW"] * ("CHW" in (tmp_path / "network.yaml").read_text()) == wanted


def test_a_flattened_input_is_saved_as_a_vector(cli, tmp_path):
    use()
    model, x = randomize(nn.Sequential(nn.Flatten(), ai8x.Linear(784, 10, wide=True))), noise(1, 1, 28, 28)
    model[1].final_scale.data.fill_(-3)
    assert "The host multiplies layer_1 by 2^-3, its final scale." in bittrue.describe(model, x, tmp_path).notes
    assert np.load(tmp_path / "sample.npy").shape == (784, 1, 1)
    cli("run", *files_in(tmp_path), "-o", tmp_path / "out.npz")
    assert np.array_equal(np.load(tmp_path / "out.npz")["output0"], forward(model, x)[0])


def test_glue_after_the_last_layer_is_the_hosts(tmp_path):
    use()
    model = randomize(Net(lambda s, x: s.a(x).permute(0, 2, 3, 1).flatten(1).relu(), a=conv(3, 4)))
    notes = bittrue.describe(model, noise(1, 3, 4, 4), tmp_path).notes
    assert "The host does the rest, as the model does: a transposition, a clamp." in notes


MISFITS = {
    "only equal": lambda: (pair(lambda s, x: s.c(torch.cat((s.a(x), s.b(x)), 1)), (3, 4), (3, 8), (12, 4)), (3, 4, 4)),
    "c: .* a transposition": lambda: (
        pair(lambda s, x: s.c(s.b(s.a(x)).transpose(2, 3)), (3, 4), (4, 4), (4, 4)),
        (3, 4, 4),
    ),
    "wide values take 16,384 words": lambda: (conv(3, 8, wide=True), (3, 64, 64)),
    "1 more that are read with them, take 9,800 words": lambda: (summed(), (64, 70, 70)),
    r"weights end [\d,]+ words past": lambda: (
        nn.Sequential(conv(4, 1024, 3, bias=False), conv(1024, 4, **bits(1))),
        (4, 2, 2),
    ),
    "bias ends 112 bytes past": lambda: (
        nn.Sequential(*(conv(312, 312, bias=True, **bits(1)) for _ in range(5))),
        (312, 1, 1),
    ),
    "takes 33 layers": lambda: (nn.Sequential(*(conv(4, 4) for _ in range(33))), (4, 2, 2)),
    "flattens 100 channels": lambda: (nn.Sequential(conv(3, 100), nn.Flatten(), ai8x.Linear(400, 2)), (3, 2, 2)),
}


@pytest.mark.parametrize("words", MISFITS)
def test_what_does_not_fit_is_named_and_not_written(words, cli, tmp_path):
    use()
    model, shape = MISFITS[words]()
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.describe(randomize(model), noise(1, *shape), tmp_path / "out")
    bittrue.export(model, noise(1, *shape), tmp_path / "net.onnx", "integer")
    cli("describe", tmp_path / "net.onnx", "-o", tmp_path / "out", status=1)
    cli("inspect", tmp_path / "net.onnx", status=1)
    assert not (tmp_path / "out").exists()


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def converted_resnet(device, folder):
    blocks = Block(16, 16), Block(16, 32), Block(32, 64), Block(64, 128)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    )
    converted = bittrue.convert(model.eval(), torch.rand(8, 3, 32, 32) * 2 - 1, device=device)
    return bittrue.describe(converted.model, noise(1, 3, 32, 32), folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
@pytest.mark.parametrize("device", ["MAX78000", "MAX78002"])
def test_a_converted_residual_network(device, cli, tmp_path):
    result = converted_resnet(device, tmp_path)
    cli("inspect", *files_in(tmp_path), *[x for x in result.options if "rounding" in x])


@needs_generator
@pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
@pytest.mark.parametrize("device", ["MAX78000", "MAX78002"])
def test_the_generator_builds_a_converted_residual_network(device, cli, tmp_path):
    assert generate([(tmp_path, shlex.split(converted_resnet(device, tmp_path).command)[2:])]) != [None]
    cli("compare", *files_in(tmp_path)[:3], "--against", tmp_path / "firmware")
