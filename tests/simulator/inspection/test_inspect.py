import json
from pathlib import Path

import pytest
import torch
from torch import nn

from bittrue import ai8x
from bittrue.importer.checkpoint.reader import read_checkpoint
from bittrue.layers import setting
from bittrue.layers.capture.captured import capture
from bittrue.simulator.inspection.inspecting import inspect_model
from bittrue.targets.max7800x.devices import AI84, MAX78000, MAX78002

from helpers.common import NETWORKS, SHARED, Net, bits, needs_shared, network_arguments, randomize
from helpers.descriptions import DEMO_DESCRIPTION, describe


@pytest.fixture
def report(cli, tmp_path):
    def run(*arguments, status=0):
        printed = cli("inspect", *arguments, "--json", tmp_path / "r.json", status=status)
        return {**json.loads((tmp_path / "r.json").read_text()), "out": printed.out, "err": printed.err}

    return run


@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
def test_the_shared_networks_fit_their_devices(report, name):
    found = report(*network_arguments(name))
    state = read_checkpoint(SHARED / "networks" / name / "quantized.pth.tar").state
    counts = {key[:-9]: value.numel() for key, value in state.items() if key.endswith("op.weight")}
    assert found["totals"]["weight_bytes"] == sum(
        n * (int(state[x + "weight_bits"]) or 8) / 8 for x, n in counts.items()
    )
    assert ("--fifo" in found["options"]) == (name == "catsdogs")
    if name != "mobile":
        described = report(*network_arguments(name, "network.yaml"))
        assert described["totals"].pop("cycles") >= found["totals"].pop("cycles")
        assert described["totals"] == {**found["totals"], "layers": found["totals"]["layers"] + (name == "unet")}


@needs_shared
def test_mobile_does_not_fit_the_max78000(report):
    found = report(*network_arguments("mobile"), "--device", "MAX78000", status=1)
    assert [x["layer"] for x in found["violations"]] == ["block1.depthwise", "block2.depthwise"]
    assert "block2.depthwise: depthwise groups: 96, and the MAX78000 allows 1. Use " in found["out"]


def test_the_figures_of_the_demo(report, demo):
    found = report(*demo)
    state = torch.load("quantized.pth.tar", weights_only=True)["state_dict"]
    width = int(state["conv3.weight_bits"])
    bias = state["conv3.op.bias"] // 2 ** (width - 1)
    assert found["layers"][2] == {
        "name": "conv3",
        "includes": ["add"],
        "operation": "add, max pool 2x2, conv 3x3 relu",
        "inputs": ["conv1", "conv2"],
        "input_shapes": [[16, 8, 8], [16, 8, 8]],
        "output_shape": [32, 4, 4],
        "type": "int8",
        "scale": None,
        "zero_point": 0,
        "weight_bits": width,
        "shift": int(state["conv3.output_shift"]) + 8 - width,
        "macs": 16 * 9 * 32 * 4 * 4,
        "weight_bytes": 16 * 9 * 32 * width // 8,
        "accumulator_bound": 128 * int((state["conv3.op.weight"].abs().sum((1, 2, 3)) + bias.abs()).max()),
        "cycles": found["layers"][2]["cycles"],
    }
    assert (found["totals"]["layers"], found["totals"]["bias_values"]) == (5, 16 + 16 + 32 + 32 + 10)


def test_a_model_needs_no_checkpoint(report, demo):
    found = report("model.py", "--input-shape", "1,8,8", "--arg", "weight_bits=4")
    first = found["layers"][0]
    assert (first["weight_bits"], first["weight_bytes"], first["shift"]) == (4, 16 * 9 // 2, None)
    assert first["accumulator_bound"] == 9 * 8 * 128 + 128 * 128


def test_a_description_without_a_checkpoint_says_what_it_needs(cli, report, tmp_path):
    path = describe(
        tmp_path / "n.yaml",
        [{"out_channels": 100}, {"quantization": 2}, {"op": "mlp", "flatten": True, "processors": 0xFF}],
    )
    error = cli("inspect", path, "--input-shape", "3,4,4", status=2).err
    assert "n.yaml:4: layer 2: without a checkpoint" in error and "Add out_channels" in error
    found = report(path, "--input-shape", "3,4,4", "--arg", "num_classes=5")
    assert [x["weight_bytes"] for x in found["layers"]] == [2700, 100 * 8 * 9 // 4, 8 * 16 * 5]
    assert "layer(s) 1 are counted from processor masks" in found["err"]


def test_a_description_is_counted_as_it_is_written(report, demo):
    Path("n.yaml").write_text(
        DEMO_DESCRIPTION.replace("  - name: third", "  - weight_source: second\n  - op: none\n  - name: third")
    )
    described, modelled = report("n.yaml", *demo[1:])["totals"], report(*demo)["totals"]
    assert (described["layers"], described["weight_bytes"]) == (7, modelled["weight_bytes"])


def test_limits_that_only_a_description_can_break(report, tmp_path):
    layers = [{"op": "none", "streaming": True}] * 9 + [
        {"op": "mlp", "flatten": True, "max_pool": 2, "out_channels": 2}
    ]
    found = report(describe(tmp_path / "n.yaml", layers), "--input-shape", "3,4,4", status=1)
    assert [(x["layer"], x["figure"], x["limit"]) for x in found["violations"]] == [("8", 9, 8), ("9", "2x2", "none")]


def inspected(build, *arguments, device=MAX78000):
    """`build` gives the model, or a list of its layers, and the input's shape."""
    with setting.using(setting.Setting(device, True, enforce_limits=False)):
        model, shape = build(*arguments)
    model = nn.Sequential(*model) if isinstance(model, list) else model
    return inspect_model(capture(randomize(model), [shape]), trained=True, plan=False)


def conv(inputs=1, outputs=1, kernel=1, width=8, kind=ai8x.Conv2d, **options):
    return kind(inputs, outputs, kernel, **{"bias": False, **options}, **bits(width))


def conv1d(*arguments, **options):
    return conv(*arguments, kind=ai8x.Conv1d, **options)


def linear(inputs, outputs=1):
    return ai8x.Linear(inputs, outputs, **bits())


def joined(first):
    return Net(
        lambda s, x: s.last(torch.cat((s.a(x), s.b(x)), 1)), a=conv(1, first), b=conv(1, 6), last=conv(first + 6)
    )


def shrink():
    return conv(pooling="Max", pool_size=16, pool_stride=16)


# What is built and the input's shape, for a figure; the last figure that fits, and the first that does not.
SMALL, LARGE = MAX78000, MAX78002
LIMITS = [
    ("layers in all", SMALL, lambda n: ([conv() for _ in range(n)], (1, 2, 2)), 32, 33),
    ("layers in all", LARGE, lambda n: ([conv() for _ in range(n)], (1, 2, 2)), 128, 129),
    ("input channels", SMALL, lambda n: ([conv(n)], (n, 2, 2)), 1024, 1025),
    ("output channels", SMALL, lambda n: ([conv(1, n)], (1, 2, 2)), 1024, 1025),
    ("output channels", LARGE, lambda n: ([conv(1, n, bias=True)], (1, 2, 2)), 1024, 1025),
    ("output channels with a bias", SMALL, lambda n: ([conv(1, n, bias=True)], (1, 2, 2)), 512, 513),
    ("input rows or columns", SMALL, lambda n: ([conv(1, 1, 3)], (1, 3, n)), 1023, 1024),
    ("input rows or columns", LARGE, lambda n: ([conv1d(1, 1, 3)], (1, n)), 2047, 2048),
    ("weight bytes in all", SMALL, lambda n: ([conv(1024, n, width=4)], (1024, 1, 1)), 864, 865),
    ("weight bytes in all", LARGE, lambda n: ([conv(1024, n, 3)], (1024, 3, 3)), 260, 261),
    (
        "bias values in all",
        SMALL,
        lambda n: (
            [x for c in (511, 511, 511, 511) for x in (conv(1, c, bias=True), conv(c))]
            + [conv(1, n - 2044, bias=True)],
            (1, 1, 1),
        ),
        2048,
        2049,
    ),
    ("words of its", SMALL, lambda n: ([conv(1, n)], (1, 64, 128)), 64, 65),
    ("words of its", LARGE, lambda n: ([conv()], (1, 128, n)), 160, 161),
    ("words of its", SMALL, lambda n: ([conv() for _ in range(n - 1)] + [shrink()], (1, 96, 96)), 8, 9),
    ("kernel size", SMALL, lambda n: ([conv(kernel=n)], (1, 8, 8)), 3, 2),
    ("padding", SMALL, lambda n: ([conv(kernel=3, padding=n)], (1, 8, 8)), 2, 3),
    ("padding of a kernel of 1", SMALL, lambda n: ([conv(padding=n)], (1, 8, 8)), 0, 1),
    ("stride", LARGE, lambda n: ([conv(stride=n)], (1, 8, 8)), 1, 2),
    ("dilation", SMALL, lambda n: ([conv(kernel=3, dilation=n)], (1, 8, 8)), 1, 2),
    ("dilation", LARGE, lambda n: ([conv(kernel=3, dilation=n)], (1, 40, 40)), 1, 2),
    ("groups", LARGE, lambda n: ([conv(4, 4, groups=n)], (4, 2, 2)), 4, 2),
    ("depthwise groups", SMALL, lambda n: ([conv1d(4, 4, groups=n)], (4, 2)), 1, 4),
    ("kernel size", SMALL, lambda n: ([conv1d(kernel=n)], (1, 20)), 9, 10),
    ("padding", SMALL, lambda n: ([conv1d(kernel=5, padding=n)], (1, 20)), 2, 3),
    ("stride", SMALL, lambda n: ([conv1d(stride=n)], (1, 20)), 1, 2),
    ("dilation", SMALL, lambda n: ([conv1d(kernel=1, dilation=n)], (1, 1023)), 1023, 1024),
    (
        "dilation of a kernel of 2 with padding",
        SMALL,
        lambda n: ([conv1d(kernel=2, dilation=n, padding=1)], (1, 99)),
        8,
        9,
    ),
    ("dilation of a kernel", SMALL, lambda n: ([conv1d(kernel=n, dilation=4)], (1, 20)), 3, 4),
    ("input channels with padding", LARGE, lambda n: ([conv1d(n, 1, 3, padding=1)], (n, 4)), 64, 65),
    ("kernel size", SMALL, lambda n: ([conv(kernel=n, kind=ai8x.ConvTranspose2d, stride=2)], (1, 4, 4)), 3, 1),
    ("padding", SMALL, lambda n: ([conv(kernel=3, kind=ai8x.ConvTranspose2d, stride=2, padding=n)], (1, 8, 8)), 2, 3),
    ("pooling window", SMALL, lambda n: ([conv(pooling="Avg", pool_size=(2, n))], (1, 20, 20)), 16, 17),
    ("pooling stride", SMALL, lambda n: ([conv(pooling="Max", pool_stride=n)], (1, 20, 20)), 16, 17),
    ("pooling stride", SMALL, lambda n: ([conv(pooling="Max", pool_stride=(2, n))], (1, 8, 8)), 2, 1),
    ("pooling dilation", SMALL, lambda n: ([conv(pooling="Max", pool_dilation=n)], (1, 8, 8)), 1, 2),
    ("span of a dilated", LARGE, lambda n: ([conv(pooling="Max", pool_dilation=n)], (1, 20, 20)), 15, 16),
    ("output features", LARGE, lambda n: ([linear(4, n)], (4,)), 1024, 1025),
    ("input features", LARGE, lambda n: ([linear(n)], (n,)), 1024, 1025),
    ("flattened pixels", SMALL, lambda n: ([conv(), nn.Flatten(), linear(n)], (1, 1, n)), 256, 257),
    ("flattened values", SMALL, lambda n: ([conv(1, n), nn.Flatten(), linear(n * 256)], (1, 16, 16)), 64, 65),
    ("channels of concatenated parts", SMALL, lambda n: (joined(n), (1, 2, 2)), 6, 4),
    ("kernel size", AI84, lambda n: ([conv(kernel=n)], (1, 8, 8)), 3, 1),
]


@pytest.mark.parametrize(("what", "device", "case", "good", "bad"), LIMITS, ids=[x[0] for x in LIMITS])
def test_each_limit_from_both_sides(what, device, case, good, bad):
    fitting, broken = (inspected(case, n, device=device) for n in (good, bad))
    assert not fitting.violations
    (violation,) = broken.chip.violations
    assert violation.breach.what.startswith(what) and violation.breach.remedy
    assert violation.layer in [row.name for row in broken.layers]


def test_all_broken_limits_are_listed():
    result = inspected(
        lambda: ([conv(4, 600, 5, stride=2, bias=True), conv(600, 600, 3, groups=600), conv(600, 700)], (4, 20, 20))
    )
    assert [(x.layer, x.breach.figure, x.breach.limit) for x in result.chip.violations] == [
        ("0", 5, "1 or 3"),
        ("0", 2, 1),
        ("0", 600, 512),
        ("1", 600, 1),
        ("2", 4 * 600 * 25 + 600 * 9 + 600 * 700, 432 * 1024),
    ]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda s, x: s.a(s.pool(x)), 1),
        (lambda s, x: s.pool(s.a(x)), 2),
        (lambda s, x: s.a(s.pool(s.pool(x))), 2),
        (lambda s, x: s.a(s.pool(s.add(x, s.a(x)))), 2),
        (lambda s, x: s.a(s.add(s.pool(x), s.pool(s.a(x)))), 2),
        (lambda s, x: s.a(s.add(s.pool(x), s.a(s.pool(x)))), 3),
        (lambda s, x: s.a(s.add(s.add(x, x), x)), 2),
        (lambda s, x: s.a(torch.max_pool2d(x, 2)), 1),
        (lambda s, x: s.fc(s.pool(s.a(x)).flatten(1)), 3),
    ],
)
def test_layers_are_counted_as_the_chip_does_and_shared_weights_once(function, count):
    result = inspected(
        lambda: (Net(function, a=conv(), pool=ai8x.MaxPool2d(2), add=ai8x.Add(), fc=linear(16)), (1, 8, 8))
    )
    assert result.totals["layers"] == count
    assert result.totals["weight_bytes"] == (17 if result.layers[-1].name == "fc" else 1)


def test_the_ai84_has_no_capacity_table():
    result = inspected(lambda: ([conv(1, 1, 3), nn.Flatten(), ai8x.SoftwareLinear(36, 2)], (1, 8, 8)), device=AI84)
    assert not result.violations and result.totals["layers"] == 1
    assert any("no capacity table for the AI84" in note for note in result.notes)
