"""What model code does between and after the layers."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bittrue
from bittrue import ai8x
from bittrue.layers.capture.captured import capture

from helpers.common import Net, assert_same, bits, forward, noise, randomize, run_onnx, small_net, use

X = noise(5, 3, 4, 6)


def interleaved(y):
    out = torch.zeros(y.shape[0], 1, 8, 12)
    for index in range(4):
        out[:, :, index // 2 :: 2, index % 2 :: 2] = y[:, index : index + 1]
    return out


def delayed(y):
    out = torch.zeros_like(y)
    out[..., 2:] = y[..., :-2]
    return out


GLUE = {
    "filled piece by piece": interleaved,
    "partly filled": delayed,
    "view by len": lambda y: y.view(len(y), 2, 8, 6),
    "view by -1": lambda y: y.view(-1, 8, 2, 6),
    "permute": lambda y: y.permute(0, 3, 1, 2).contiguous(),
    "transpose": lambda y: y.transpose(2, 3),
    "squeeze all": lambda y: y.unsqueeze(2).squeeze(),
    "slices": lambda y: y[:, 1:, ::2, -4:-1],
    "select": lambda y: y[:, :, 2][..., None],
    "index list": lambda y: y[:, [2, 0, 0]],
    "chunk": lambda y: torch.cat(y.chunk(2, 1)[::-1], dim=-1),
    "stack": lambda y: torch.stack((y[:, 0], y[:, 3]), 1),
    "flip": lambda y: y.flip(1, 3),
    "roll": lambda y: torch.roll(y, 1, 2),
    "upsample": lambda y: F.interpolate(y, scale_factor=2),
    "upsample to a size": lambda y: F.interpolate(y, size=(12, 12), mode="nearest"),
    "pixel shuffle": lambda y: F.pixel_shuffle(y, 2),
    "unfold_batch": lambda y: ai8x.unfold_batch(y, 2),
    "zero padding": lambda y: F.pad(y, (1, 0, 2, 3)),
    "reflection": lambda y: F.pad(y, (1, 1, 1, 1), mode="reflect"),
    "dropout": lambda y: F.dropout(y, 0.5, training=False).float().clone(),
    "max pooling": lambda y: F.max_pool2d(y, 2),
    "relu in place": lambda y: y.relu_(),
    "clamp": lambda y: y.clamp(-20, 30),
}


def around(glue):
    use()
    channels = glue(torch.zeros(2, 4, 4, 6)).shape[1]
    layers = {"a": ai8x.Conv2d(3, 4, 1, **bits()), "b": ai8x.Conv2d(channels, 2, 1, **bits())}
    return randomize(Net(lambda self, x: self.b(glue(self.a(x))), **layers))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", GLUE)
def test_glue_is_exact_at_any_batch_size(name, tmp_path):
    model = around(GLUE[name])
    expected = forward(model, X)
    for rows in (5, 1):
        wanted = [expected[0][:rows]]
        for engine in ("numpy", "native", "onnxruntime", "torch"):
            assert_same(bittrue.Simulator(model, X[:1], engine).run(X[:rows]), wanted)
        for mode in ("full", "integer"):
            assert_same(run_onnx(bittrue.export(model, X[:1], tmp_path / "net.onnx", mode).path, X[:rows]), wanted)


def test_other_glue_is_refused_by_name_and_labelled_in_full(tmp_path):
    model = around(lambda y: torch.maximum(y, y.flip(1)))
    with pytest.raises(bittrue.BittrueError, match="'maximum'.*'full'"):
        bittrue.export(model, X, tmp_path / "net.onnx", "integer")
    assert not list(tmp_path.iterdir())
    with pytest.warns(bittrue.BittrueWarning, match="maximum.*unproven"):
        result = bittrue.export(model, X, tmp_path / "net.onnx")
    assert result.exactness == "unproven"
    assert_same(run_onnx(result.path, X), forward(model, X))
    with pytest.warns(bittrue.BittrueWarning, match="maximum.*no chip"):
        assert_same(bittrue.Simulator(model, X).run(X), forward(model, X))
    with pytest.warns(bittrue.BittrueWarning, match="unproven"):
        assert_same(bittrue.Simulator(model, X, "onnxruntime").run(X), forward(model, X))


def write_through_view(y):
    y[:, 0].zero_()
    return y


@pytest.mark.parametrize(
    ("glue", "words"),
    [
        (write_through_view, "zero_|view"),
        (lambda y: (y.data.clamp_(min=0), y)[1], "view"),
        (lambda y: y.flip(1) if len(y) > 1 else y, "batch size 1"),
        (lambda y: y.flip(0), "flip"),
        (lambda y: F.dropout(y, 0.5), "dropout"),
        (lambda y: y.to(torch.uint8).float(), "'to'"),
        (lambda y: y if y.sum() >= 0 else -y, "reads a tensor's values"),
        (lambda y: y if len(y) < 3 else y.flip(1), "batch size"),
    ],
)
def test_what_a_graph_cannot_stand_for_is_refused(glue, words):
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.Simulator(around(glue), X, "numpy")


def test_a_softmax_is_left_to_the_host(tmp_path):
    model, x = small_net(lambda y: (y / 2**14).softmax(1).view(y.shape[0], 5, 1)), noise(5, 3, 8, 8)
    for engine in ("numpy", "native", "onnxruntime", "torch"):
        assert_same(bittrue.Simulator(model, x[:1], engine).run(x), forward(model, x))
    with pytest.warns(bittrue.BittrueWarning, match="stops before.*softmax"):
        bittrue.export(model, x, tmp_path / "integer.onnx", "integer")
    assert_same(run_onnx(tmp_path / "integer.onnx", x), forward(small_net(), x))
    bittrue.export(model, x, tmp_path / "full.onnx")
    assert "Softmax" in {node.op_type for node in onnx.load(tmp_path / "full.onnx").graph.node}
    for name in ("full.onnx", "integer.onnx"):
        result = bittrue.compare(model, x, tmp_path / name)
        assert result
        assert "softmax" in str(result)


def test_several_inputs_outputs_scales_and_calls(tmp_path):
    def function(self, x, z):
        shared = self.a(self.a(x))
        return {"joined": torch.cat((self.small(shared), self.wide(z), self.large(z)), 1), "rest": [shared, x]}

    use()
    layers = {"a": ai8x.Conv2d(3, 3, 1, **bits()), "unused": ai8x.Conv2d(3, 3, 1)}
    layers |= {name: ai8x.Conv2d(3, 2, 1, wide=name == "wide", **bits()) for name in ("small", "wide", "large")}
    model, inputs = randomize(Net(function, **layers)), (X, noise(5, 3, 4, 6, seed=1))
    model.small.final_scale.data.fill_(-2)
    model.large.final_scale.data.fill_(3)
    direct = model(*(torch.tensor(x).float() for x in inputs))
    assert_same(bittrue.Simulator(model, inputs).run(inputs), [y.numpy() for y in (direct["joined"], *direct["rest"])])
    assert list(bittrue.Simulator(model, inputs).layers(inputs)) == ["a", "a#2", "small", "wide", "large"]
    assert bittrue.compare(model, inputs)


def test_a_wide_sum_past_float32_can_be_concatenated():
    use()
    layers = {"big": ai8x.Linear(2048, 2, wide=True, **bits()), "small": ai8x.Linear(2048, 2, **bits())}
    model = randomize(Net(lambda self, x: torch.cat((self.small(x), self.big(x)), 1), **layers))
    model.big.op.weight.data.fill_(127)
    x = np.full((1, 2048), 127)
    x[0, 0] = 126
    assert bittrue.Simulator(model, x).run(x)[0][0, -1] == 127 * (127 * 2048 - 1)
    assert bittrue.compare(model, x)


def test_software_linear_layers_chain_in_16_bits():
    use(84)
    model = randomize(nn.Sequential(ai8x.FusedSoftwareLinearReLU(64, 32, True), ai8x.SoftwareLinear(32, 4, bias=True)))
    x = noise(4, 64)
    assert bittrue.Simulator(model, x).layers(x)["0"].max() > 127
    assert bittrue.compare(model, x)


def test_layers_may_have_the_names_of_inputs_and_outputs():
    use()
    layers = {name: ai8x.Conv2d(3, 3, 1, **bits()) for name in ("input0", "output0")}
    result = bittrue.compare(randomize(Net(lambda self, x: self.output0(self.input0(x)), **layers)), X)
    assert result
    assert all([x.kind for x in check.tensors] == ["layer", "layer", "output"] for check in result.checks)


def test_a_final_scale_in_mid_network_is_ignored():
    model, x = small_net(), noise(2, 3, 8, 8)
    expected = forward(model, x)
    model.conv1.final_scale.data.fill_(1)
    with pytest.warns(bittrue.BittrueWarning, match="conv1.*final scale"):
        assert_same(bittrue.Simulator(model, x).run(x), expected)


def test_value_ranges_hold():
    model = small_net()
    graph = capture(model, [(3, 8, 8)]).graph
    assert [(node.name, node.value.shape) for node in graph.layers] == [
        ("conv1", (8, 8, 8)),
        ("conv2", (4, 4, 4)),
        ("fc", (5,)),
    ]
    assert graph.multiplications == 27 * 8 * 64 + 72 * 4 * 16 + 64 * 5
    for name, values in bittrue.Simulator(model, noise(1, 3, 8, 8)).layers(noise(500, 3, 8, 8)).items():
        assert graph.values[name].low <= values.min() <= values.max() <= graph.values[name].high
    assert graph.values["conv1"].low == 0


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m.conv1.op.weight.data.mul_(0.01), "conv1.*never quantized"),
        (lambda m: m.conv2.op.weight.data[0].fill_(8), "conv2.*4-bit weights.*-8..7"),
        (lambda m: m.conv1.op.bias.data.fill_(16384), "conv1.*biases"),
        (lambda m: m.fc.op.weight.data[0].fill_(float("nan")), "fc.*NaN"),
        (lambda m: m.conv2.output_shift.data.fill_(12), "conv2.*total shift.*16.*-15..15"),
        (lambda m: setattr(m.conv1, "bn", nn.BatchNorm2d(8)), "conv1.*fuse_bn_layers"),
        (lambda m: setattr(m.conv1, "activate", nn.ReLU6()), "conv1.*ReLU6"),
        (lambda m: setattr(m, "function", lambda s, x: s.fc(s.conv2(s.conv1(x)).view(1, -1))), r"fc.*view\(1, -1\)"),
        (lambda m: setattr(m.conv2, "wide", True), "fc.*wide"),
        (lambda m: setattr(m, "conv1", nn.Conv2d(3, 8, 1)), r"conv1 \(nn.Conv2d\)"),
        (lambda m: setattr(m, "fc", nn.Linear(64, 5)), r"fc \(nn.Linear\)"),
    ],
)
def test_mistakes_are_named(edit, words):
    model = small_net()
    edit(model)
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.Simulator(model, noise(1, 3, 8, 8))


def test_binary_weights_need_the_max78002():
    use(87)
    layer = ai8x.Linear(4, 1, wide=True, **bits(1))
    layer.op.weight.data = torch.tensor([[1.0, -1, 1, 1]])
    x = np.array([[1, 2, 3, 4]])
    assert bittrue.Simulator(layer, x).run(x)[0].item() == 6
    use(85)
    ai8x.update_model(layer)
    with pytest.raises(bittrue.BittrueError, match="MAX78002"):
        bittrue.Simulator(layer, x)


@pytest.mark.parametrize(
    ("tail", "other"),
    [(lambda y: y.argmax(1), lambda y: y.argmin(1)), (lambda y: y.view(-1), lambda y: y.flip(1).reshape(-1))],
)
def test_a_tail_without_floating_point_is_judged(tail, other, tmp_path):
    x = noise(3, 3, 8, 8)
    path = bittrue.export(small_net(tail), x, tmp_path / "net.onnx").path
    assert bittrue.compare(small_net(tail), x, path)
    assert bittrue.compare(small_net(other), x, path).first.name == "output0"


def test_a_buffer_can_be_the_output_and_an_input_unused():
    use()
    model = randomize(Net(lambda self, x, _: interleaved(self.a(x)), a=ai8x.Conv2d(3, 4, 1, **bits())))
    model.a.final_scale.data.fill_(2)
    assert not capture(model, [(3, 4, 6)] * 2).tail
    assert len(bittrue.compare(model, (X, X)).checks) >= 4
    assert bittrue.compare(model, (X, X))


def test_what_training_code_attaches_to_a_model(tmp_path):
    use(85, False)
    model = nn.Sequential(*(ai8x.Conv2d(3, 3, 1, **bits()) for _ in range(3))).eval()
    model[1].op = model[0].op
    nn.utils.parametrizations.weight_norm(model[2].op)
    with (tmp_path / "log").open("w") as model.log:
        assert_same(bittrue.Simulator(model, X).run(X), [128 * forward(model, X / 128)[0]])
    assert torch.equal(model[0](x=torch.ones(1, 3, 1, 1)), model[1](torch.ones(1, 3, 1, 1)))


def test_constants_in_training_units_are_noticed():
    use(85, False)
    model = nn.Sequential(ai8x.Conv2d(3, 3, 1, **bits()), ai8x.Clamp(-1, 1), ai8x.Conv2d(3, 3, 1, **bits()))
    with pytest.warns(bittrue.BittrueWarning, match="2: the chip does not compute here what training does"):
        bittrue.Simulator(model, X)


@pytest.mark.parametrize("simulate", [True, False])
@pytest.mark.parametrize("kept", ["made in forward", "in a plain list"])
def test_a_chip_layer_that_is_no_submodule_is_refused(kept, simulate):
    """Left in training mode, it would clamp the chip's integers to -1..1."""

    def function(self, x):
        y = self.a(x)
        return self.b((ai8x.Add() if kept == "made in forward" else self.listed[0])(y, y))

    use(simulate=simulate)
    model = Net(function, a=ai8x.Conv2d(3, 4, 3, **bits()), b=ai8x.Conv2d(4, 4, 1, **bits()))
    model.listed = [ai8x.Add()]
    with pytest.raises(bittrue.BittrueError, match=r"ai8x.Add in Net.forward: .* no submodule .* nn.ModuleList"):
        capture(model, [(3, 8, 8)])
