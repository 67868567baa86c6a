import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bittrue
from bittrue import ai8x
from bittrue.files.errors import InputError, UnsupportedError
from bittrue.layers.base import chip_layers

from helpers.common import ROOT, Net, assert_same


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12))
        self.down = nn.Sequential(nn.Conv2d(12, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(256, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.down(F.relu(x + self.block(x))))


def train(parameters, function, x, y, epochs, rate):
    optimizer = torch.optim.Adam(parameters, rate)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(function(x[rows]), y[rows]).backward()
            optimizer.step()


@pytest.fixture(scope="module")
def digits():
    """A trained model, its training data, and the demo's inputs, which it has not seen."""
    data = pytest.importorskip("sklearn.datasets").load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    x = torch.tensor(np.minimum(data.images[order, None] * 16 - 128, 127)).float() / 128
    y = torch.tensor(data.target[order])
    assert np.array_equal(x[:450] * 128, np.load(ROOT / "api" / "demo_data" / "inputs.npy"))
    torch.manual_seed(0)
    model = Digits()
    train(model.parameters(), model, x[450:], y[450:], 5, 4e-3)
    return model.eval(), (x[450:], y[450:]), (x[:450], y[:450])


def run(result, *x):
    encoded = result.encode(*x)
    return result.decode(bittrue.Simulator(result.model, encoded, "numpy").run(encoded))


def points(scores, labels):
    return 100 * np.mean(np.argmax(scores, 1) == labels.numpy())


def decibels(model, result, *x):
    with torch.no_grad():
        wanted = model.eval()(*x).numpy()
    return 10 * np.log10(np.square(wanted).sum() / np.square(run(result, *x)[0] - wanted).sum())


def small():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


def images(count=32):
    return torch.randn(count, 2, 6, 6)


@pytest.mark.slow
def test_a_trained_cnn_loses_at_most_a_point_and_exports_exactly(digits, tmp_path):
    model, (seen, _), (x, y) = digits
    result = bittrue.convert(model, [seen[:64]])
    before = points(model(x).detach().numpy(), y)
    assert before > 95
    assert points(run(result, x)[0], y) >= before - 1
    encoded = result.encode(x)
    assert bittrue.compare(result.model, encoded[:32])
    for mode in ("full", "integer"):
        assert bittrue.export(result.model, encoded[:1], tmp_path / "net.onnx", mode).exactness == "exact"
        assert bittrue.compare(result.model, encoded[:1], tmp_path / "net.onnx", inputs=encoded)
    assert result.model.head_2.wide
    assert torch.equal(encoded, (x * 128).to(torch.int8))  # inputs that are bytes already stay as they are


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*2-bit weights are too coarse")  # their noise lies near the limit for that warning
def test_fine_tuning_recovers_what_few_bits_lose(digits, tmp_path):
    model, (seen, labels), (x, y) = digits
    result = bittrue.convert(model, [seen[:64]], weight_bits=2)
    assert {layer.bits for layer in chip_layers(result.model).values() if hasattr(layer, "op")} == {2}
    loss_before = F.cross_entropy(torch.from_numpy(run(result, seen)[0]), labels)
    train(result.model.train().parameters(), result.model, result.encode(seen) / 128, labels, 3, 2e-3)
    assert F.cross_entropy(torch.from_numpy(run(result, seen)[0]), labels) < loss_before
    assert points(run(result, x)[0], y) > 90
    with torch.no_grad():
        assert_same([result.predict(x)[0].detach().numpy()], run(result, x))
    code, checkpoint, _ = result.save(tmp_path, x)
    saved = bittrue.load(code, checkpoint, encoded := result.encode(x))
    assert_same(result.decode(bittrue.Simulator(saved, encoded, "numpy").run(encoded)), run(result, x))


def test_small_steps_do_not_tip_the_scale_of_a_wide_layer(digits):
    model, (seen, _), (x, _) = digits
    for factor in (0.9, 1.1):
        result = bittrue.convert(model, [seen[:64]])
        before = np.abs(run(result, x)[0]).mean()
        result.model.head_2.op.weight.data *= factor
        assert np.abs(run(result, x)[0]).mean() / before == pytest.approx(factor, abs=0.03)


@pytest.mark.slow
def test_torchs_own_models_convert_or_are_refused_by_name(tmp_path):
    pytest.importorskip("expecttest")
    command = [ROOT / "benchmarks" / "conversion.py", "--survey-only", "--seeds", "3", "--json", tmp_path / "all.json"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "all.json").read_text())
    good = [name for name, found in results.items() if found.get("snr_db", 0) >= 30]
    assert len(good) >= (59 if torch.__version__ >= "2.13" else 25)  # the models are torch's, and older ones have fewer
    assert "ResNetBase" in good
    assert all(name in found["refused"] for name, found in results.items() if "snr_db" not in found)
    assert "mod (nn.LSTM)" in results["RNNDynamicModel"]["refused"]


def test_nothing_outside_is_changed():
    model, x = small().train(), images()
    state, given, generator = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    result = bittrue.convert(model, [x], device="MAX78002")
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert torch.equal(x, given)
    assert torch.equal(generator, torch.get_rng_state())
    assert ai8x.dev is None
    assert result.device == result.model.layer0.setting.chip.name == "MAX78002"
    assert decibels(model, result, x) > 30


def test_a_result_can_be_copied_and_pickled():
    x = images()
    result = bittrue.convert(nn.Sequential(small(), nn.Softmax(1)), [x])
    for other in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert_same(run(other, x), run(result, x))


def test_the_noise_that_is_reported_is_the_chips():
    model, x = small().eval(), images()
    result = bittrue.convert(model, [x])
    assert list(result.noise) == ["layer0", "layer4"]
    assert result.snr[0] == pytest.approx(decibels(model, result, x), abs=0.01)
    assert result.noise["layer4"] == pytest.approx(result.snr[0], abs=0.01)
    assert "1 (nn.BatchNorm2d): it is folded into 0 (nn.Conv2d)" in result.rewrites


BATCHES = {
    "a generator": lambda x: (part for part in x.split(5)),
    "arrays": lambda x: [part.double().numpy() for part in x.split(16)],
    "one tensor": lambda x: x,
    "a data loader": lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x), dtype=torch.long)), 8),
    "targets": lambda x: [(x, torch.zeros(len(x), 3))],
    "dicts": lambda x: [{"input": x, "label": None}],
}


@pytest.mark.parametrize("form", BATCHES)
def test_calibration_in_any_form_gives_the_same(form):
    model, x = small(), images()
    assert_same(run(bittrue.convert(model, BATCHES[form](x)), x), run(bittrue.convert(model, [x]), x))


def test_the_end_of_a_long_calibration_counts_too():
    model, loud = nn.Linear(4, 4), 50 * torch.randn(2000, 4)
    result = bittrue.convert(model, (x for x in (torch.randn(4000, 4), loud)))
    assert decibels(model, result, loud) > 30


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.head = small(), nn.Linear(7, 2)

    def forward(self, image, extra):
        return self.head(torch.cat([extra / 100, self.image(image)], 1))


@pytest.mark.filterwarnings("ignore:the converted model does not fit")  # it concatenates parts of two widths
def test_several_inputs_have_scales_of_their_own():
    model, x = Two(), (images(64), 100 * torch.randn(64, 4))
    for calibration in ([x], [(*x, torch.zeros(64))], [(x, torch.zeros(64))], x):
        result = bittrue.convert(model, calibration)
        assert decibels(model, result, *x) > 30
    assert result.inputs[1].scale > 50 * result.inputs[0].scale


def test_equalization_is_kept_only_where_it_helps():
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(256, 8)
    factors = 10 ** torch.linspace(-2, 2, 16)
    model[0].weight.data *= factors[:, None]
    model[0].bias.data *= factors
    model[2].weight.data /= factors
    result = bittrue.convert(model, [x[:128]])
    assert decibels(model, result, x[128:]) > 30
    assert any("equalized" in line for line in result.rewrites)
    assert not any("equalized" in line for line in bittrue.convert(nn.Linear(8, 4), [x]).rewrites)


def test_input_features_in_unlike_units_get_scales_of_their_own():
    units = 10 ** torch.arange(4.0)
    model, x = nn.Linear(4, 4), torch.randn(256, 4) * units
    model.weight.data /= units
    result = bittrue.convert(model, [x[:128]])
    assert len(result.inputs[0].scale) == 4
    assert decibels(model, result, x[128:]) > 30


def test_the_bias_makes_up_for_truncated_averages():
    model, x = nn.Sequential(nn.AvgPool1d(16), nn.Flatten(), nn.Linear(64, 1)), torch.rand(256, 64, 16)
    model[2].weight.data.fill_(1 / 64)
    model[2].bias.data.zero_()
    result = bittrue.convert(model, [x[:128]])
    error = (run(result, x[128:])[0] - model(x[128:]).detach().numpy()).mean()
    assert abs(error) < 0.05 * result.inputs[0].scale  # truncation alone takes half a step
    assert any(line.startswith("biases: corrected") for line in result.rewrites)


def test_relu6_holds_for_inputs_far_past_the_calibration():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU6())
    result = bittrue.convert(model, [20 * torch.randn(64, 4)])
    assert run(result, 1000 * torch.randn(64, 4))[0].max() == pytest.approx(6, abs=1e-5)


def test_depthwise_layers_stay_so_where_the_device_has_them():
    model, x = nn.Sequential(nn.Conv2d(2, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8)), images(64)
    for device, groups in (("MAX78000", 1), ("MAX78002", 8)):
        result = bittrue.convert(model, [x], device)
        assert result.model.layer2.op.groups == groups
        assert decibels(model, result, x) > 30


def test_dilated_pooling_needs_the_device_that_has_it():
    model, x = nn.Sequential(nn.MaxPool1d(3, 1, dilation=2), nn.Conv1d(2, 4, 3)), torch.randn(64, 2, 20)
    assert decibels(model, bittrue.convert(model, [x], "MAX78002"), x) > 30
    with pytest.raises(UnsupportedError, match="has dilation 2"):
        bittrue.convert(model, [x])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
@pytest.mark.parametrize("stage", ["plain", "fused", "prepared"])
def test_models_written_for_torch_quantization(stage):
    quantization, x = torch.ao.quantization, images(64)
    model = Net(
        lambda m, x: m.out(m.sum.add_relu(m.body(y := m.into(x)), y)),
        into=quantization.QuantStub(),
        body=nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU()),
        sum=torch.ao.nn.quantized.FloatFunctional(),
        out=quantization.DeQuantStub(),
    )
    given, names = model, [["body.0", "body.1", "body.2"]]
    if stage == "fused":
        given = quantization.fuse_modules(model.eval(), names)
    elif stage == "prepared":
        given = quantization.fuse_modules_qat(model, names)
        given.qconfig = quantization.get_default_qat_qconfig()
        given = quantization.prepare_qat(given)
    result = bittrue.convert(given, [x])
    assert [type(layer).__name__ for layer in result.model.children()] == ["FusedConv2dReLU", "Add", "FusedConv2dReLU"]
    assert decibels(model, result, x) > 30


def test_one_error_lists_all_that_is_refused():
    def forward(m, x):
        x = m.rnn(m.gate(m.big(m.first(x))).flatten(2))[0]
        x = m.drop(m.attend(x, x, x)[0].flip(0))
        return m.fine(F.gelu(x))

    model = Net(
        forward,
        first=nn.Conv2d(2, 2, 1),
        big=nn.Conv2d(2, 4, 5),
        gate=nn.Sigmoid(),
        rnn=nn.LSTM(4, 4, batch_first=True),
        attend=nn.MultiheadAttention(4, 2, batch_first=True),
        drop=nn.Dropout(),
        fine=nn.Linear(4, 4),
    )
    with pytest.raises(UnsupportedError) as caught:
        bittrue.convert(model, [images()])
    lines = dict(line.strip().split(": ", 1) for line in str(caught.value).splitlines()[1:])
    assert set(lines) == {
        *("big (nn.Conv2d)", "gate (nn.Sigmoid)", "rnn (nn.LSTM)", "attend (nn.MultiheadAttention)"),
        *("'flip' in Net.forward", "'gelu' in Net.forward"),
    }
    assert all(". " in text for text in lines.values())  # a cause, and a suggestion


REFUSED = {
    "dilation 2x2": lambda: nn.Conv2d(2, 2, 3, dilation=2),
    "windows that differ": lambda: nn.AdaptiveAvgPool2d(5),
    "fewer values at the edges": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "track_running_stats": lambda: nn.BatchNorm2d(2, track_running_stats=False),
    "interpolates": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "no activation of the chip's": lambda: nn.LeakyReLU(),
    "saturation cannot": lambda: nn.Hardtanh(-1, 2),
    "as a gate does": lambda: Net(lambda m, x: x * x),
    "broadcasts": lambda: Net(lambda m, x: x + x.mean((2, 3), keepdim=True)),
    "across channels": lambda: Net(lambda m, x: x.mean(1, keepdim=True).repeat(1, 2, 1, 1)),
    "evaluation mode too": lambda: Net(lambda m, x: F.dropout(x)),
    "into Python": lambda: Net(lambda m, x: x if x.sum() > 0 else -x),
    "depend on the batch size": lambda: Net(lambda m, x: x / len(x)),
    "indices are used": lambda: Net(lambda m, x: F.max_pool2d(x, 2, return_indices=True)[1].float()),
}


@pytest.mark.parametrize("words", REFUSED)
def test_nothing_is_approximated_in_silence(words):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), REFUSED[words](), nn.Conv2d(2, 2, 1))
    with pytest.raises(UnsupportedError, match=words):
        bittrue.convert(model, [torch.randn(8, 2, 7, 9)])


@pytest.mark.parametrize(
    ("device", "words"), [("MAX78000", "MAX78000 has none"), ("MAX78002", "its generator refuses")]
)
def test_dilation_is_refused_for_the_true_reason(device, words):
    with pytest.raises(UnsupportedError, match=words):
        bittrue.convert(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, dilation=2)), [images()], device)


def test_a_result_that_is_too_large_comes_with_a_warning():
    model, x = nn.Sequential(*(nn.Conv2d(2, 2, 1) for _ in range(33))), images(4)
    with pytest.warns(bittrue.BittrueWarning, match="does not fit the MAX78000.*inspect"):
        assert len(bittrue.convert(model, [x]).noise) == 33


BAD = {
    "holds no input": lambda: bittrue.convert(small(), []),
    "iterable of batches": lambda: bittrue.convert(small(), None),
    "NaN or infinity": lambda: bittrue.convert(small(), [images() / 0]),
    "batch 1: .*one size": lambda: bittrue.convert(small(), [images(), images()[..., :5]]),
    "0 fails on a batch of shape": lambda: bittrue.convert(small(), [torch.randn(4, 3, 6, 6)]),
    "the model takes 2": lambda: bittrue.convert(Two(), [images()]),
    "weight_bits is 3": lambda: bittrue.convert(small(), [images()], weight_bits=3),
    "Did you mean": lambda: bittrue.convert(small(), [images()], "MAX7800"),
    "not a torch module": lambda: bittrue.convert(small().state_dict(), [images()]),
    "weight, bias: lazy": lambda: bittrue.convert(nn.LazyConv2d(2, 3), [images()]),
    "chip layer already": lambda: bittrue.convert(ai8x.Conv2d(2, 2, 3), [images()]),
    "Add the batch axis": lambda: bittrue.convert(small(), [images()]).encode(images()[0]),
    "has 1 output": lambda: bittrue.convert(small(), [images()]).decode([]),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_explained(words):
    with pytest.raises(InputError, match=words):
        BAD[words]()
