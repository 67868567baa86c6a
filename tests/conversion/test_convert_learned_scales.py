"""Conversion of models that torch has quantized, against those models themselves and against tflite-micro."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bittrue
from bittrue.files.tflite.reader import read_network

from helpers.common import assert_same
from helpers.conversion import decibels
from helpers.int8_files import on_micro

tq = pytest.importorskip("torch.ao.quantization")

from torch.ao.quantization import quantize_fx  # noqa: E402
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize  # noqa: E402

from helpers.torch_quantization import (  # noqa: E402
    SHAPE,
    Residual,
    fake_quantizers,
    observed,
    outputs_of,
    prepared,
    prepared_with_fx,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning:torch", "ignore:torch.quan", "ignore::FutureWarning"
)


@pytest.fixture
def x():
    return torch.randn(32, *SHAPE)


def default(x, backend="x86"):
    """The one for x86 has a reduced range, and a scale for each channel."""
    return prepared(Residual().fused(), tq.get_default_qat_qconfig(backend), x)


def learnable(x):
    model = prepared(Residual().fused(), fake_quantizers(per_channel=False, kind=_LearnableFakeQuantize), x)
    for module in model.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.enable_param_learning()
            module.scale.data *= 0.9
            module.zero_point.data += 0.4
    return model


def chain():
    layers = [nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10, bias=False)]
    return tq.QuantWrapper(tq.fuse_modules_qat(nn.Sequential(*layers), [["0", "1"]]))


FORMS = {
    "reduced range": default,
    "per tensor": lambda x: default(x, "qnnpack"),
    "not fused": lambda x: prepared(Residual(), fake_quantizers(), x),
    "4-bit weights": lambda x: prepared(Residual().fused(), fake_quantizers(weight_bits=4), x),
    "learnable": learnable,
    "converted": lambda x: tq.convert(default(x)),
    "fx": lambda x: prepared_with_fx(Residual(), x),
    "fx converted": lambda x: quantize_fx.convert_fx(prepared_with_fx(Residual(), x, "x86")),
    "fx reference": lambda x: quantize_fx.convert_to_reference_fx(prepared_with_fx(Residual(), x)),
    "decomposed": lambda x: quantize_fx._convert_to_reference_decomposed_fx(prepared_with_fx(Residual(), x)),
}


def written(result, folder):
    (path,) = result.save(folder)
    return path.read_bytes()


def closeness(model, result, x):
    return decibels(outputs_of(model, x).numpy(), result.predict(x)[0].detach().numpy())


def state_of(model):
    return [value.clone() for value in model.buffers()], [module.training for module in model.modules()]


QUICK_FORMS = ("reduced range", "learnable", "converted", "fx", "decomposed")


@pytest.mark.parametrize("name", [x if x in QUICK_FORMS else pytest.param(x, marks=pytest.mark.slow) for x in FORMS])
def test_each_form_needs_only_the_shape_of_its_input(name, x, tmp_path):
    model = FORMS[name](x)
    buffers, modes = state_of(model)
    result = bittrue.convert(model, [x], "tflite-micro")
    assert all(map(torch.equal, buffers, model.buffers())) and modes == state_of(model)[1]
    assert not any("not kept" in line or "calibration" in line or "refit" in line for line in result.rewrites)
    assert result.snr[0] == pytest.approx(closeness(model, result, x), abs=0.01)
    assert result.snr[0] > 28 and next(iter(result.noise.values())) > 38

    encoded = result.encode(x)
    outputs = on_micro(written(result, tmp_path), [encoded.numpy()])
    assert_same(bittrue.Simulator(result.model).run(encoded), outputs)
    from_zeros = bittrue.convert(model, [torch.zeros(1, *SHAPE)], "tflite-micro")
    assert torch.equal(from_zeros.predict(x)[0], result.predict(x)[0])


@pytest.mark.parametrize("weight_bits", [8, 4])
def test_the_file_has_the_integers_and_scales_of_torchs_own_conversion(weight_bits, x, tmp_path):
    model = prepared(Residual().fused(), fake_quantizers(weight_bits=weight_bits), x).apply(tq.disable_observer)
    result = bittrue.convert(model, [x], "tflite-micro", weight_bits)
    network = read_network(written(result, tmp_path))
    converted = tq.convert(model)
    _, weights, _ = network.operators[0].inputs
    theirs = converted.stem[0].weight()
    assert np.array_equal(weights.scales, theirs.q_per_channel_scales().numpy())
    limit = 2 ** (weight_bits - 1)
    assert np.array_equal(weights.values, theirs.int_repr().clamp(-limit, limit - 1).permute(0, 2, 3, 1))
    layers = [converted.quant, converted.stem[0], converted.head[4]]
    tensors = [network.inputs[0], network.operators[0].outputs[0], network.outputs[0]]
    for layer, tensor in zip(layers, tensors):
        assert (tensor.scale, tensor.zero_point) == (float(layer.scale), int(layer.zero_point) - 128)


def test_activations_of_four_bits(x):
    model = prepared(chain(), fake_quantizers(4, 4), x)
    result = bittrue.convert(model, [x], "tflite-micro")
    assert closeness(model, result, x) > 25 and len(result.predict(x)[0].unique()) <= 16
    with pytest.warns(bittrue.BittrueWarning, match="depends on just how the model rounds"):
        coarse = prepared(chain(), fake_quantizers(3, 4), x)
        on_chip = bittrue.convert(coarse, [x])
    assert on_chip.snr[0] == pytest.approx(closeness(coarse, on_chip, x), abs=0.01)
    assert max(on_chip.noise.values()) < 15
    assert any(line.startswith("activations: the model's scales are not kept") for line in on_chip.rewrites)


def test_activations_of_sixteen_bits(x):
    activation = tq.FakeQuantize.with_args(
        quant_min=-(2**15), quant_max=2**15 - 1, dtype=torch.qint32, qscheme=torch.per_tensor_symmetric
    )
    model = prepared(chain(), tq.QConfig(activation, fake_quantizers().weight), x)
    narrow = bittrue.convert(model, [x], "tflite-micro")
    assert any("more steps than int8" in line for line in narrow.rewrites) and narrow.snr[0] > 30
    wide = bittrue.convert(model, [x], "tflite-micro", activation_bits=16)
    assert not any("not kept" in line for line in wide.rewrites) and closeness(model, wide, x) > 70


@pytest.mark.parametrize("kind", ["switched off", "observers"])
def test_a_model_that_only_observes_keeps_its_scales_and_is_measured_in_float(kind, x):
    if kind == "observers":
        model = chain().eval()
        model.qconfig = tq.default_qconfig
        model = observed(tq.prepare(model), x)
    else:
        model = prepared(chain(), fake_quantizers(), x).apply(tq.disable_fake_quant)
    result = bittrue.convert(model, [x * 0.5], "tflite-micro")
    assert result.inputs[0].scale == float(model.quant.activation_post_process.calculate_qparams()[0])
    assert result.snr[0] == pytest.approx(closeness(model, result, x * 0.5), abs=0.01)


def with_powers_of_two(x):
    activation = tq.FakeQuantize.with_args(
        quant_min=-128, quant_max=127, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric
    )
    model = prepared(chain(), tq.QConfig(activation, fake_quantizers(per_channel=False).weight), x)
    for module in model.modules():
        if isinstance(module, tq.FakeQuantize):
            module.scale.copy_(2 ** module.scale.log2().ceil())
    return model


def test_the_chip_keeps_powers_of_two(x):
    model = with_powers_of_two(x)
    result = bittrue.convert(model, [x])
    assert not any("not kept" in line for line in result.rewrites)
    assert result.inputs[0].scale == float(model.quant.activation_post_process.scale)


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_a_learned_scale_comes_before_a_sensors_integers(device):
    x = torch.randint(0, 256, (32, *SHAPE)) / 255 - 0.4
    model = with_powers_of_two(x)
    result = bittrue.convert(model, [x], device)
    assert result.inputs[0].scale == float(model.quant.activation_post_process.scale)
    assert any("since the model has a scale of its own" in line for line in result.rewrites)
    with_zero_point = prepared(chain(), fake_quantizers(per_channel=False), x)
    assert closeness(with_zero_point, bittrue.convert(with_zero_point, [x], device), x) > 30


def test_the_chip_keeps_weights_of_four_bits(x):
    model = prepared(chain(), fake_quantizers(8, 4, per_channel=False), x)
    result = bittrue.convert(model, [x], weight_bits=4)
    assert not any("weights" in line for line in result.rewrites)
    assert closeness(model, result, x) > 27


def test_learned_weights_are_not_refitted_on_the_chip():
    x = torch.randn(128, *SHAPE)
    result = bittrue.convert(prepared(Residual().fused(), fake_quantizers(), x), [x])
    assert sum("weights' scales are not kept" in line for line in result.rewrites) == 4
    assert not any("refit" in line for line in result.rewrites)


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.along = nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv1d(4, 6, 3, 2, 1)
        self.activations = nn.Sequential(nn.Hardswish(), nn.BatchNorm2d(8), nn.LeakyReLU(), nn.ELU(), nn.Dropout())

    def forward(self, x):
        y = self.activations(self.first(x))
        y = F.avg_pool2d(self.up(y * torch.sigmoid(y)), 3) + 0.5
        return self.along(y[:, :, 1:].reshape(y.size(0), 4, -1)).tanh().mean(2)


def test_the_kernels_of_a_converted_model(x):
    model = quantize_fx.convert_fx(prepared_with_fx(Varied(), x, "x86"))
    assert closeness(model, bittrue.convert(model, [torch.zeros(1, *SHAPE)], "tflite-micro"), x) > 28


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="its torch.export decomposes the layers")
@pytest.mark.parametrize("build", [Residual, Varied])
def test_an_exported_graph_needs_no_calibration(build, x):
    """PT2E gives such a graph: operators of ATen and of `quantized_decomposed`, for one batch size."""
    model = quantize_fx._convert_to_reference_decomposed_fx(prepared_with_fx(build(), x))
    exported = torch.export.export(model, (x[:2],)).module()
    assert closeness(model, bittrue.convert(exported, device="tflite-micro"), x) > 28


def test_noise_is_measured_ahead_of_the_hosts_part(x):
    model = default(x)
    with_tail = nn.Sequential(model, nn.Softmax(1))
    assert bittrue.convert(with_tail, [x]).snr == pytest.approx(bittrue.convert(model, [x]).snr, abs=1)


class Truncating(tq.FakeQuantize):
    def forward(self, x):
        super().forward(x)
        return (x / self.scale).floor() * self.scale


def test_a_fake_quantizer_of_ones_own_is_named_and_measured(x):
    model = prepared(chain(), tq.QConfig(Truncating.with_args(), fake_quantizers().weight), x)
    result = bittrue.convert(model, [x], "tflite-micro")
    assert "quant.activation_post_process: its scale is not kept" in result.rewrites[0]
    assert result.snr[0] == pytest.approx(closeness(model, result, x), abs=0.01)


class WithOwnCalls(nn.Conv2d):
    def forward(self, x):
        x = torch.fake_quantize_per_tensor_affine(x, 1 / 32, 3, -128, 127)
        weight = torch.fake_quantize_per_tensor_affine(self.weight, 1 / 64, 0, -8, 7)
        return torch.fake_quantize_per_tensor_affine(F.conv2d(x, weight), 1 / 50, 100, 0, 255)


def test_a_modules_own_calls(x):
    model = WithOwnCalls(3, 4, 3)
    result = bittrue.convert(model, [x * 0], "tflite-micro")
    assert (result.inputs[0].scale, result.inputs[0].zero_point, result.outputs[0].zero_point) == (1 / 32, 3, -28)
    assert closeness(model, result, x) > 45


def test_what_is_refused(x):
    with pytest.raises(bittrue.BittrueError, match="dynamically"):
        bittrue.convert(tq.quantize_dynamic(Residual().eval()), [x], "tflite-micro")
    with pytest.raises(bittrue.BittrueError, match="QuantStub"):
        bittrue.convert(tq.convert(default(x)).stem, [x], "tflite-micro")
    with pytest.raises(bittrue.BittrueError, match="one input of zeros will do"):
        bittrue.convert(default(x), device="tflite-micro")
    with pytest.raises(bittrue.BittrueError, match="no scale. Add --calibration"):
        bittrue.convert(nn.Sequential(default(x), nn.Linear(10, 2)), [x * 0], "tflite-micro")
    diverged = copy.deepcopy(learnable(x))
    diverged.quant.activation_post_process.scale.data[:] = torch.nan
    with pytest.raises(bittrue.BittrueError, match="quant.activation_post_process: its scale is NaN"):
        bittrue.convert(diverged, [x], "tflite-micro")


MODEL_FILE = """
import torch
from helpers.torch_quantization import Residual, SHAPE, quantize_fx, tq

def plain():
    return Residual()

def prepared():
    model = Residual().fused()
    model.qconfig = tq.get_default_qat_qconfig("x86")
    return tq.prepare_qat(model)

def converted():
    return tq.convert(prepared().eval())

def fx():
    example = torch.zeros(1, *SHAPE)
    return quantize_fx.prepare_qat_fx(Residual(), tq.get_default_qat_qconfig_mapping("qnnpack"), (example,))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("factory", "form"), [("prepared", "reduced range"), ("converted", "converted"), ("fx", "fx")])
def test_from_the_command_line(factory, form, x, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = FORMS[form](x)
    (tmp_path / "qat.py").write_text(MODEL_FILE)
    torch.save(model.state_dict(), "qat.pt")
    np.save("x.npy", x.numpy())
    options = ["-c", "qat.pt", "--calibration", "x.npy", "--device", "tflite-micro", "-o", "out"]
    assert "torch has quantized" in cli("convert", "qat.py:plain", *options, status=2).err
    cli("convert", f"qat.py:{factory}", *options, "--json", "report.json")
    result = bittrue.convert(model, [x], "tflite-micro")
    assert (tmp_path / "out" / "model.tflite").read_bytes() == written(result, tmp_path / "python")
    assert json.loads((tmp_path / "report.json").read_text())["outputs"][0]["snr_db"] == result.snr[0]


def test_a_converted_instance_norm_is_measured_as_it_computes_single_inputs():
    """torch's kernel gives other results for a large batch."""
    x = torch.randn(64, *SHAPE)
    model = tq.QuantWrapper(nn.Sequential(nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.Conv2d(8, 4, 1))).eval()
    model.qconfig = tq.get_default_qconfig(torch.backends.quantized.engine)
    tq.prepare(model, inplace=True)(x)
    model = tq.convert(model)
    result = bittrue.convert(model, [x], "tflite-micro")
    expected = torch.cat([model(one) for one in x.split(1)])
    assert result.snr[0] == pytest.approx(decibels(expected.numpy(), result.predict(x)[0].detach().numpy()), abs=1)
    assert result.snr[0] > 20
