"""`convert` refits weights and rounds them with error feedback, where that lowers the noise on unseen inputs."""

import re
import runpy

import pytest
import torch
from torch import nn
from torch.nn import functional

import bittrue
from bittrue.conversion.float_graph.nodes import Node
from bittrue.conversion.rounding import patches, solver
from bittrue.conversion.rounding.network import Grid, Parameters
from bittrue.conversion.tflite_micro.nodes import Convolution
from bittrue.files.tflite.reader import read_network

from helpers.conversion import conv, decibels, net, relu, seq
from helpers.rounding import HELD_OUT, nearest_integers, smooth_inputs, trained_depthwise

pytestmark = pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")
TARGETS = ["tflite-micro", "MAX78002"]


def snr(model, result, x):
    with torch.no_grad():
        return decibels(model(x).numpy(), result.predict(x)[0].numpy())


def stated_gain(result):
    found = re.search(r"error feedback, which gains ([\d.]+) dB", "\n".join(result.rewrites))
    return found and float(found[1])


def both_ways(model, x, *args, **kwargs):
    with nearest_integers():
        plain = bittrue.convert(model, [x], *args, **kwargs)
    return plain, bittrue.convert(model, [x], *args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("device", TARGETS)
def test_a_trained_depthwise_network_gains_4_db_at_4_bits(device):
    model, x, _ = trained_depthwise()
    plain, result = both_ways(model, x[-128:], device, weight_bits=4)
    unseen = snr(model, result, x[:HELD_OUT])
    assert unseen >= snr(model, plain, x[:HELD_OUT]) + 4
    assert abs(result.snr[0] - unseen) < 2
    assert stated_gain(result) > 3


GEOMETRIES = {
    "strided and dilated": (lambda: nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (2, 3)), (3, 9, 8)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (4, 5, 6)),
    "depthwise": (lambda: nn.Conv2d(3, 6, 3, padding=1, groups=3), (3, 5, 6)),
    "1d": (lambda: nn.Conv1d(3, 4, 4, 3, 2), (3, 17)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 4, (3, 4), (2, 3), (1, 0)), (4, 4, 3)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(4, 4, 5, 2, 2), (4, 7)),
}


@pytest.mark.parametrize("case", GEOMETRIES)
def test_patches_times_weights_are_what_torch_computes(case):
    make, shape = GEOMETRIES[case]
    torch.manual_seed(0)
    module, x = make().requires_grad_(False), torch.randn(40, *shape)
    y = module(x)
    layer = Convolution(
        name="",
        origin="",
        inputs=[Node(name="", origin="", inputs=[], shape=shape)],
        shape=y.shape[1:],
        kind="ConvTranspose2d" if module.transposed else "Conv2d",
        weight=module.weight.transpose(0, 1) if module.transposed else module.weight,
        stride=module.stride,
        widths=tuple((side, side) for side in module.padding),
        dilations=module.dilation,
        groups=module.groups,
    )
    examples = patches.examples(layer, x, y, most_sites=200)
    assert len(examples.wanted) == 200
    torch.testing.assert_close(
        patches.accumulators(layer, examples.patches, layer.weight, module.bias), examples.wanted
    )


@pytest.mark.parametrize("most_columns", [640, 16])
def test_with_fine_steps_the_fit_is_least_squares(most_columns, monkeypatch):
    """The columns are orthogonal, so that solving them in parts is exact too."""
    monkeypatch.setattr(solver, "_MOST_COLUMNS", most_columns)
    torch.manual_seed(0)
    with_ones = torch.linalg.qr(torch.cat([torch.ones(300, 1), torch.randn(300, 40)], 1)).Q
    x, y = with_ones[:, 1:] * torch.linspace(1, 9, 40) + 1, torch.randn(300, 5)
    start = Parameters(torch.randn(5, 40), torch.zeros(5), steps=torch.full((5,), 1e-6))
    groups = patches.Groups(torch.arange(5)[None], torch.arange(40)[None], torch.arange(40)[None])
    grid = Grid(start.steps[None], -(10**8), 10**8, holds_bias=False)
    found = solver.LayerFit(start, groups, grid, patches.Examples(x, y)).solve(1e-9)
    wanted = torch.linalg.lstsq(functional.pad(x, (0, 1), value=1).double(), y.double()).solution.float()
    torch.testing.assert_close(torch.cat([found.weight.T, found.bias[None]]), wanted, atol=1e-4, rtol=1e-4)


LAYERS = {
    "grouped": (lambda: conv(8, 8, 3, padding=1, groups=2), (8, 6, 6)),
    "depthwise": (lambda: conv(8, 8, 3, padding=1, groups=8), (8, 6, 6)),
    "2x2": (lambda: conv(4, 6, 2), (4, 6, 6)),
    "1d": (lambda: nn.Conv1d(4, 6, 5, padding=2), (4, 20)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, 1), (6, 4, 4)),
    "linear on rows": (lambda: nn.Linear(24, 8), (3, 24)),
}


@pytest.mark.parametrize("case", LAYERS)
def test_each_kind_of_layer_gains_on_the_chip_and_keeps_the_zeros_that_conversion_adds(case):
    make, shape = LAYERS[case]
    torch.manual_seed(0)
    model, x = make(), smooth_inputs(128, shape)
    model.bias = None  # whose 4 bits would make most of the noise
    plain, result = both_ways(model, x[:64], "MAX78000", weight_bits=4)
    assert snr(model, result, x[64:]) > snr(model, plain, x[64:]) + 1
    (before,), (after,) = ([p for p in each.model.parameters() if p.ndim > 1] for each in (plain, result))
    assert not after[before == 0].any()


def test_pruned_weights_stay_zero_and_added_layers_stay_exact():
    torch.manual_seed(0)
    model = net(lambda m, x: m.b((m.a(x) + x).relu()), conv(4, 4, 3, padding=1), conv(4, 4, 3))
    model.b.weight.data *= torch.rand(4, 4, 3, 3) < 0.5
    plain, result = both_ways(model, smooth_inputs(64, (4, 6, 6)), weight_bits=4)
    assert stated_gain(result)
    assert torch.equal(result.model.b.op.weight == 0, model.b.weight == 0)
    assert torch.equal(result.model.relu.op.weight, plain.model.relu.op.weight)


def test_calls_that_share_weights_still_do(tmp_path):
    torch.manual_seed(0)
    model = net(lambda m, x: m.a(m.a(m.a(x) + x) + x), conv(6, 6, 3, padding=1))
    x = smooth_inputs(128, (6, 5, 5))
    plain, result = both_ways(model, x[:64], "tflite-micro", weight_bits=4)
    assert snr(model, result, x[64:]) > snr(model, plain, x[64:]) + 2
    operators = read_network(result.save(tmp_path)[0].read_bytes()).operators
    weights = [operator.inputs[1].data.tobytes() for operator in operators if operator.kind == "CONV_2D"]
    assert weights == weights[:1] * 3


@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize("copies", [1, 4])
def test_few_inputs_do_no_harm_and_do_not_flatter(device, copies):
    """A layer this wide can be fitted to 12 inputs almost without error, and to their copies too."""
    torch.manual_seed(0)
    model, x = seq(nn.Linear(200, 40)), torch.rand(400, 200) - 0.5
    plain, result = both_ways(model, x[:16].repeat(copies, 1), device, weight_bits=4)
    unseen = snr(model, result, x[16:])
    assert unseen > snr(model, plain, x[16:]) - 0.5
    assert result.snr[0] < unseen + 1.5


def test_it_is_the_same_each_time_and_leaves_the_random_state_alone(tmp_path):
    torch.manual_seed(0)
    model, x = seq(conv(4, 8, 3), relu(), conv(8, 4, 3)), smooth_inputs(64, (4, 12, 12))
    contents = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        result = bittrue.convert(model, [x], "tflite-micro", weight_bits=4)
        assert torch.equal(torch.get_rng_state(), state)
        contents.append(result.save(tmp_path / str(seed))[0].read_bytes())
    assert stated_gain(result)
    assert contents[0] == contents[1]


REQUESTS = {
    "2 bits": {"weight_bits": 2},
    "1 bit": {"weight_bits": 1},
    "budget": {"max_weight_bytes": 200},
    "policy": {"policy": {"weight_bits": 4, "shift_quantile": 0.9}},
}


@pytest.mark.parametrize("request_name", REQUESTS)
def test_the_chip_layers_compute_what_was_fitted(request_name):
    torch.manual_seed(0)
    model, x = seq(conv(4, 6, 3), conv(6, 4, 3)), smooth_inputs(192, (4, 8, 8))
    plain, result = both_ways(model, x[:64], **REQUESTS[request_name])
    gain = snr(model, result, x[64:]) - snr(model, plain, x[64:])
    assert gain > 1
    assert abs(gain - stated_gain(result)) < 1.5


def test_training_resumes_from_the_refitted_weights(tmp_path):
    torch.manual_seed(0)
    model, x = seq(conv(4, 6, 3), relu(), conv(6, 4, 3)), smooth_inputs(64, (4, 8, 8))
    result = bittrue.convert(model, [x], weight_bits=4)
    assert stated_gain(result)
    result.save(tmp_path, x)
    bittrue.ai8x.set_device(85, simulate=False, round_avg=False)
    resumed = runpy.run_path(str(tmp_path / "model.py"))["converted"]()
    resumed.load_state_dict(torch.load(tmp_path / "qat.pth.tar")["state_dict"])
    encoded = result.encode(x) / 128
    assert torch.equal(resumed.train()(encoded), result.model(encoded))
