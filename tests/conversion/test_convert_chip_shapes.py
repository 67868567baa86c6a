"""Widths, paddings and strides that the chip lacks are rewritten until the network has a description."""

import random
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bittrue

from helpers import generator
from helpers.common import Net, assert_same, needs_dynamo
from helpers.conversion import decibels, lively, onnx_file


@pytest.fixture
def assert_described(cli, tmp_path_factory):
    """The description must give the model's integers, and those the float model's outputs.

    Where the vendor's generator is at hand, it must agree too. Returns the conversion.
    """

    def check(model, shape, device="MAX78000"):
        folder = tmp_path_factory.mktemp("converted")
        x = torch.randn(8, *shape)
        result = bittrue.convert(lively(model), [torch.randn(32, *shape)], device=device)
        written = result.write(folder, x)
        assert written.description, written.obstacle
        encoded = result.encode(x)
        outputs = bittrue.Simulator(result.model, encoded).run(encoded)
        assert decibels(model(x).detach().numpy(), result.decode(outputs)[0]) > 24

        described = bittrue.load(written.description, folder / "quantized.pth.tar", encoded, device=device)
        on_chip = bittrue.Simulator(described, encoded).run(encoded)
        assert_same([on_chip[0].reshape(outputs[0].shape)], outputs)
        if generator.FOLDER:
            generator.assert_generated([(folder, ["--device", device, *written.options])], cli)
        return result

    return check


def joining(widths, reader="conv", pooled_part=None):
    """Branches of these widths are concatenated. One of them may be pooling of the trunk, which then has its width."""
    trunk_width = 8 if pooled_part is None else widths[pooled_part]
    total = sum(widths)

    def forward(m, x):
        trunk = m.trunk(x).relu()
        parts = [branch(trunk).relu() for branch in m.branches]
        if pooled_part is not None:
            parts[pooled_part] = trunk if reader == "linear" else F.max_pool2d(trunk, 3, 1, 1)
        joined = torch.cat(parts, 1)
        if reader == "pooling":
            return m.first(F.max_pool2d(joined, 2))
        if reader == "two":
            return m.last(m.first(joined) + m.second(joined))
        if reader == "linear":
            return m.linear(joined.flatten(1))
        return m.first(joined)

    return Net(
        forward,
        trunk=nn.Conv2d(3, trunk_width, 1),
        branches=nn.ModuleList(nn.Conv2d(trunk_width, width, 1) for width in widths),
        first=nn.Conv2d(total, 4, 1),
        second=nn.Conv2d(total, 4, 1),
        last=nn.Conv2d(4, 4, 1),
        linear=nn.Linear(total * 16, 4),
    )


@pytest.mark.parametrize("device", ["MAX78000", "MAX78002"])
def test_72_and_24_channels_are_joined(device, assert_described):
    result = assert_described(joining([72, 24]), (3, 4, 4), device)
    assert len(result.types) == 5


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("seed", range(16))
def test_any_widths_are_joined(seed, assert_described):
    rng = random.Random(seed)
    widths = [rng.randint(1, 90) for _ in range(rng.randint(2, 4))]
    reader = ("conv", "pooling", "two", "linear")[seed % 4]
    pooled_part = 0 if seed % 3 == 0 else None
    assert_described(joining(widths, reader, pooled_part), (3, 4, 4), rng.choice(["MAX78000", "MAX78002"]))


def test_flattened_images_of_unequal_widths_are_joined(assert_described):
    def forward(m, x):
        return m.c(torch.cat([m.a(x).relu().flatten(1), m.b(x).relu().flatten(1)], 1))

    model = Net(forward, a=nn.Conv2d(3, 5, 1), b=nn.Conv2d(3, 9, 1), c=nn.Linear(14 * 16, 4))
    assert_described(model, (3, 4, 4))


def test_a_flattened_image_is_filled_up_to_whole_passes(assert_described):
    model = nn.Sequential(nn.Conv2d(3, 100, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(400, 4))
    assert len(assert_described(model, (3, 4, 4)).types) == 3


def dilated(taps, dilation, style, channels=8):
    reach = (taps - 1) * dilation
    padding = {"same": "same", "padded ahead": 0, "cropped": reach}[style]

    def forward(m, x):
        x = m.a(x).relu()
        x = m.b(F.pad(x, (reach, 0)) if style == "padded ahead" else x)
        x = x[:, :, :-reach] if style == "cropped" else x
        return m.c(m.norm(x).relu())

    middle = nn.Conv1d(channels, 8, taps, dilation=dilation, padding=padding)
    return Net(forward, a=nn.Conv1d(4, channels, 1), b=middle, norm=nn.BatchNorm1d(8), c=nn.Conv1d(8, 4, 1))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("length", "taps", "dilation", "style", "layers"),
    [
        (64, 3, 8, "same", 3),
        (100, 3, 8, "same", 7),
        (64, 2, 4, "same", 3),
        (40, 2, 16, "same", 11),
        (64, 3, 8, "padded ahead", 4),
        (64, 2, 32, "padded ahead", 3),
        (64, 3, 8, "cropped", 4),
        (100, 3, 8, "cropped", 8),
        (64, 3, 4, "cropped", 4),
        (64, 3, 2, "cropped", 4),
    ],
)
def test_a_dilated_convolution_is_padded(length, taps, dilation, style, layers, assert_described):
    assert len(assert_described(dilated(taps, dilation, style), (4, length)).types) == layers


def test_the_max78002_pads_a_wide_sequence(assert_described):
    assert_described(dilated(3, 1, "same", channels=96), (4, 20), "MAX78002")


@pytest.mark.parametrize("conv", [nn.Conv2d(8, 8, 1, padding=1), nn.Conv1d(8, 8, 2, padding=2)], ids=["2d", "1d"])
def test_padding_may_be_as_long_as_the_kernel(conv, assert_described):
    model = nn.Sequential(type(conv)(3, 8, 1), nn.ReLU(), conv, nn.ReLU(), type(conv)(8, 4, 1))
    assert_described(model, (3, *[6] * len(conv.stride)))


def around(layer):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), layer, nn.Conv2d(8, 4, 3, padding=1))


@pytest.mark.parametrize(
    "layer",
    [nn.MaxPool2d((1, 2)), nn.AvgPool2d((1, 4)), nn.MaxPool2d((3, 2), (1, 2)), nn.Conv2d(8, 8, 3, (1, 2), 1)],
    ids=str,
)
def test_a_stride_along_the_columns_alone(layer, assert_described):
    assert_described(around(layer), (3, 8, 16))


@pytest.mark.parametrize(("window", "shape"), [((2, 1), (3, 8, 8)), ((1, 2), (3, 40, 60))])
def test_other_unequal_strides_get_a_remedy_that_works(window, shape, assert_described, tmp_path):
    x = torch.randn(8, *shape)
    with pytest.warns(bittrue.BittrueWarning, match=r"2 \(nn.MaxPool2d\): its stride differs .* as MaxPool2d\(2\) has"):
        bittrue.convert(around(nn.MaxPool2d(window)), [x]).save(tmp_path, x)
    assert_described(around(nn.MaxPool2d(2)), shape)


def sigmoid_on_scores(y):
    return torch.cat([y[:, :4], y[:, 4:].sigmoid()], 1)


def split_and_joined(y):
    centres, sizes, scores = y.permute(0, 2, 3, 1).split([2, 2, 3], -1)
    return torch.cat([centres.sigmoid() * 2 - 0.5, sizes.exp(), scores.softmax(-1)], -1)


def assigned(y):
    y[:, :2] = y[:, :2].tanh()
    y[:, 4] = y[:, 4].sigmoid()
    return y


def two_levels(y):
    levels = [sigmoid_on_scores(level).flatten(2) for level in (y, y[:, :, :2])]
    return torch.cat(levels, 2).transpose(1, 2)


def reordered(y):
    return torch.cat([y[:, 4:].sigmoid().flatten(1), y[:, :4].flatten(1)], 1)


def detector(tail):
    return Net(lambda m, x: tail(m.b(m.a(x).relu())), a=nn.Conv2d(3, 8, 3, padding=1), b=nn.Conv2d(8, 7, 1))


@pytest.mark.parametrize("tail", [sigmoid_on_scores, split_and_joined, assigned, two_levels, reordered])
def test_the_host_makes_its_calls_on_parts_of_an_output(tail, tmp_path):
    model = detector(tail)
    x = torch.randn(16, 3, 4, 4)
    result = bittrue.convert(model, [torch.randn(64, 3, 4, 4)])
    assert result.write(tmp_path, x).description
    (predicted,) = result.predict(x)
    assert decibels(model(x).detach().numpy(), predicted.detach().numpy()) > 30
    predicted.sum().backward()
    assert all(result.model.b.op.weight.grad.flatten(1).any(1)[:4])

    written = runpy.run_path(str(tmp_path / "model.py"))
    encoded = written["encode"](x)
    outputs = bittrue.Simulator(result.model, encoded).run(encoded)
    assert torch.equal(torch.as_tensor(written["decode"](outputs)[0]), predicted)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=[needs_dynamo, pytest.mark.slow])])
def test_assignments_to_channels_are_read_from_onnx(dynamo, tmp_path):
    model = detector(assigned)
    x = torch.randn(16, 3, 4, 4)
    result = bittrue.convert(onnx_file(model, x, tmp_path / "net.onnx", dynamo), [torch.randn(64, 3, 4, 4)])
    assert result.write(tmp_path / "out", x).description
    assert decibels(model(x).detach().numpy(), result.predict(x)[0].detach().numpy()) > 30


def test_an_assignment_to_scattered_channels_is_refused_from_onnx(tmp_path):
    def every_other(y):
        y[:, ::2] = y[:, ::2] * 2
        return y

    x = torch.randn(16, 3, 4, 4)
    with pytest.raises(bittrue.BittrueError, match="more than a fixed range"):
        bittrue.convert(onnx_file(detector(every_other), x, tmp_path / "net.onnx"), [x])


def test_a_layer_cannot_read_joined_tails():
    model = nn.Sequential(detector(sigmoid_on_scores), nn.Conv2d(7, 2, 1))
    with pytest.raises(bittrue.BittrueError, match="'sigmoid' in 0.forward: is no activation"):
        bittrue.convert(model, [torch.randn(8, 3, 4, 4)])


@pytest.mark.parametrize(("length", "step"), [(64, -1), (100, -1), (90, 0), (200, 93)])
def test_one_step_of_a_long_sequence(length, step, assert_described):
    model = Net(lambda m, x: m.b(m.a(x)[:, :, step]), a=nn.Conv1d(3, 8, 3, padding=1), b=nn.Linear(8, 3))
    assert len(assert_described(model, (3, length)).noise) <= 5
