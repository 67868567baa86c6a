"""Training and simulate modes, without the reference."""

import copy
import io
import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x, ai8x_blocks
from bittrue.layers.arithmetic import kernels, quantizer

from helpers.common import (
    Net,
    assert_same,
    bits,
    exporters,
    forward,
    known_layer,
    noise,
    random_network,
    randomize,
    run_onnx,
    small_net,
    torch_export,
    use,
)


def branching():
    def function(self, x):
        x = self.a(x)
        x = self.xor(self.add(self.b(x), x), self.sub(x, self.b(x)))
        return self.fc(self.pool(self.up(x)).flatten(1))

    return Net(
        function,
        a=ai8x.FusedAvgPoolConv2dAbs(3, 4, 3, padding=1),
        b=ai8x.FusedConv2dBN(4, 4, 3, padding=1),
        add=ai8x.Add(),
        sub=ai8x.Sub(),
        xor=ai8x.BitwiseXor(),
        up=ai8x.FusedConvTranspose2dBNReLU(4, 6, 3, stride=2, padding=1),
        pool=ai8x.AvgPool2d(2),
        fc=ai8x.Linear(96, 5, bias=True, wide=True),
    )


def trained(width=8):
    model = branching()
    model.a.op.weight.data *= 8  # so that sums saturate
    model(torch.randn(8, 3, 8, 8))
    ai8x.fuse_bn_layers(model)
    ai8x.initiate_qat(model, {"weight_bits": width, "shift_quantile": 0.95})
    return model.eval()


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("round_avg", [False, True])
def test_what_was_trained_is_what_ships(width, round_avg):
    use(85, False, round_avg)
    model, x = trained(width), noise(16, 3, 8, 8)
    before = copy.deepcopy(model.state_dict())
    assert_same(bittrue.Simulator(model, x, "numpy").run(x), [forward(model, x / 128)[0] * 2 ** (6 + width)])
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_qat_is_exact_past_float32():
    use(85, False)
    layer = ai8x.Conv2d(1024, 2, 3, wide=True, **bits()).eval()
    layer.op.weight.data.uniform_(0.5, 0.99)
    x = np.abs(noise(2, 1024, 3, 3).clip(-127))
    (exact,) = bittrue.Simulator(layer, x, "numpy").run(x)
    assert exact.min() > 2**24
    assert_same([forward(layer, x / 128)[0] * 2**14], [exact])


def test_loading_a_state_dict_needs_no_update_model():
    use(85, False)
    model, x = trained(4), noise(4, 3, 8, 8) / 128
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    resumed = branching().eval()
    ai8x.fuse_bn_layers(resumed)
    resumed.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    assert resumed.add.clamps
    assert_same(forward(resumed, x), forward(model, x))


@pytest.mark.parametrize("groups", [1, 2])
def test_folding_a_transposed_convolution_keeps_its_function(groups):
    use(87, False)
    layer = ai8x.FusedConvTranspose2dBNReLU(4, 6, 3, stride=2, groups=groups).double()
    layer.bn.weight.data.uniform_(0.5, 2)
    x = torch.randn(8, 4, 5, 5, dtype=torch.float64)
    layer(x)
    before = layer.eval()(x)
    ai8x.fuse_bn_layers(layer)
    torch.testing.assert_close(layer(x), before)


@pytest.mark.parametrize("name", ["FusedMaxPoolConv1dBNAbs", "FusedAvgPoolConv1dBNAbs"])
def test_abs_is_applied(name):
    assert getattr(ai8x, name)(2, 3, 3)(torch.randn(4, 2, 16)).min() >= 0


@pytest.mark.parametrize("quantile", [0.0, 0.3, 0.985, 0.995, 0.99999, 1.0])
@pytest.mark.parametrize("count", [1, 2, 7, 1000, 73729])
def test_quantile_is_torchs(quantile, count):
    values = torch.randn(count)
    assert quantizer.largest(values, None, quantile) == torch.quantile(values.abs(), quantile)


def test_simulate_mode_follows_changes_to_its_parameters():
    model, x = small_net(), noise(2, 3, 8, 8)
    edits = [
        lambda: model.conv1.op.weight.data[0].neg_().clamp_(max=127),
        lambda: model.fc.op.bias.detach().numpy().fill(1280),
        lambda: model.conv2.output_shift.data.sub_(1),
    ]
    for edit in edits:
        before = forward(model, x)
        edit()
        assert not np.array_equal(forward(model, x)[0], before[0])
        assert_same(forward(model, x), bittrue.Simulator(model, x, "numpy").run(x))


def test_simulate_mode_is_exact_without_mkldnn_and_under_autocast():
    use()
    layer, x = randomize(ai8x.Conv2d(64, 8, 3, wide=True, **bits())), noise(32, 64, 8, 8)
    expected = bittrue.Simulator(layer, x, "numpy").run(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        assert_same(forward(layer, x), expected)
    with torch.autocast("cpu"):
        assert_same(forward(layer, x), expected)


def test_simulate_mode_passes_gradients_and_gives_contiguous_outputs():
    model = small_net()
    x = torch.tensor(noise(2, 3, 8, 8)).float().contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.inference_mode():
        assert model.conv1(x.detach()).is_contiguous()
    model(x).sum().backward()
    assert x.grad.abs().sum() > 0


def test_layers_keep_their_device_until_update_model():
    use(85, True, False)
    truncating = ai8x.AvgPool1d(2)
    use(87, True, True)
    rounding, x = ai8x.AvgPool1d(2), torch.tensor([[[-1.0, -2.0, 2.0, 3.0]]])
    assert truncating(x).tolist() == [[[-1, 2]]]
    assert rounding(x).tolist() == [[[-2, 3]]]
    ai8x.update_model(truncating)
    assert truncating(x).tolist() == [[[-2, 3]]]


def test_options_may_be_switched_off_in_other_words():
    layer = ai8x.FusedConv2dBN(1, 1, 1, batchnorm=False, pooling="", activation="None")
    assert (layer.bn, layer.pool, layer.activation) == (None, None, None)


def test_layers_can_be_pickled():
    layer, inputs, expected = known_layer("conv2d-007")
    forward(layer, inputs)
    assert_same(forward(pickle.loads(pickle.dumps(layer)), inputs), [expected])


@pytest.mark.parametrize(
    ("device", "build", "words"),
    [
        (85, lambda: ai8x.Conv2d(3, 4, 5), "kernel_size=5.*MAX78000.*1 or 3"),
        (85, lambda: ai8x.FusedMaxPoolConv2d(3, 4, 3, stride=2), "stride=2.*MAX78000.*stride 1"),
        (85, lambda: ai8x.DepthwiseConv2d(4, 4, 3), "groups=4.*MAX78000.*MAX78002"),
        (85, lambda: ai8x.MaxPool2d(17), "pool_size=17.*MAX78000.*1 to 16"),
        (85, lambda: ai8x.Linear(4, 2000), "out_features=2000.*1024"),
        (85, lambda: ai8x.Conv2d(3, 4, 3, **bits(3)), "weight_bits=3.*1, 2, 4 or 8"),
        (85, lambda: ai8x.FusedConv2dReLU(3, 4, 3, wide=True), "activation='ReLU'.*wide"),
        (85, lambda: ai8x.FusedConv2dBN(3, 4, 3, bias=False), "bias=False.*batchnorm"),
        (87, lambda: ai8x.Conv1d(65, 4, 3, padding=1), "padding=1.*MAX78002.*64"),
        (84, lambda: ai8x.FusedConv2dAbs(3, 4, 3), "activation='Abs'.*AI84"),
        (84, lambda: ai8x.Linear(3, 4), "AI84.*SoftwareLinear"),
    ],
)
def test_constraints_name_argument_device_and_limit(device, build, words):
    use(device)
    with pytest.raises(bittrue.BittrueError, match=words):
        build()


@pytest.mark.parametrize(
    ("block", "children", "shape"),
    [
        (lambda: ai8x_blocks.Fire(8, 4, 4, 12), "squeeze_layer expand1x1_layer expand3x3_layer", (16, 8, 8)),
        (lambda: ai8x_blocks.ResidualBottleneck(8, 8, 2, bias=True), "conv1 conv2 conv3 resid", (8, 8, 8)),
        (lambda: ai8x_blocks.ResidualBottleneck(8, 4, 1, 2, True, True), "conv2 conv3", (4, 4, 4)),
        (lambda: ai8x_blocks.ConvResidualBottleneck(8, 8, 2, bias=True), "conv1 conv2 resid", (8, 8, 8)),
        (lambda: ai8x_blocks.MBConvBlock(8, 4, bias=True), "depthwise_conv project_conv resid", (4, 8, 8)),
        (
            lambda: ai8x_blocks.MBConvBlock(8, 8, bias=True, expand_ratio=2, fused=True),
            "expand_conv project_conv resid",
            (8, 8, 8),
        ),
    ],
)
def test_blocks(block, children, shape):
    use(87, False)
    model, x = block().eval(), noise(2, 8, 8, 8)
    assert list(dict.fromkeys(key.split(".")[0] for key in model.state_dict())) == children.split()
    ai8x.fuse_bn_layers(model)
    ai8x.initiate_qat(model, {"weight_bits": 8})
    (y,) = bittrue.Simulator(model, x).run(x)
    assert y.shape[1:] == shape
    assert_same([y / 128], forward(model, x / 128))


@pytest.mark.sampled(every=5)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
@exporters
@pytest.mark.parametrize("case", [0, 3, 5, 6, "large-sum-314", "large-sum-317", "qat"])
def test_users_own_export_is_exact_after_prep(case, dynamo, tmp_path):
    if case == "qat":
        use(85, False)
        model, x = trained(4), noise(3, 3, 8, 8) / 128
    else:
        model, x = random_network(case) if isinstance(case, int) else (known_layer(case)[0], known_layer(case)[1][0])
    expected, keys = forward(model, x), list(model.state_dict())
    ai8x.onnx_export_prep(model)
    assert list(model.state_dict()) == keys
    torch_export(model.eval(), torch.tensor(x).float(), tmp_path / "own.onnx", dynamo)
    assert_same(run_onnx(onnx.load(tmp_path / "own.onnx"), x), expected)


def test_a_constructors_trial_run_rejects_nothing():
    use()
    model = nn.Sequential(ai8x.FusedAvgPoolConv2d(1, 2, 3, **bits()), ai8x.Conv2d(2, 2, 1, wide=True))
    assert model(torch.full((1, 1, 8, 8), float("nan"))).shape == (1, 2, 2, 2)


def test_simulate_mode_says_where_it_cannot_be_exact():
    with pytest.raises(bittrue.BittrueError, match="cannot be exact on a 'meta' device"):
        kernels.require_float64(torch.zeros(1, device="meta"))
