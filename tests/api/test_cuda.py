"""People train on a GPU, so models and batches arrive there. The CPU and the known answers say what is right."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x, precision

from helpers.common import (
    KNOWN,
    NETWORKS,
    Net,
    assert_same,
    forward,
    known_layer,
    needs_shared,
    network,
    noise,
    outputs_of,
    random_network,
    run_onnx,
    small_net,
    use,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("fastest_cuda_kernels"),
]
GPU = "cuda"


def on_gpu(model, *inputs):
    return forward(copy.deepcopy(model).to(GPU), tuple(map(np.asarray, inputs)), GPU)


def is_on_gpu(model):
    return {x.device.type for x in model.state_dict().values()} == {GPU}


@pytest.mark.parametrize("name", KNOWN)
def test_known_answers(name):
    layer, inputs, expected = known_layer(name)
    assert_same(on_gpu(layer.eval(), *inputs), [expected])


@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
def test_real_networks(name):
    model, expected = network(name)
    assert_same(on_gpu(model, expected["input"]), outputs_of(expected))


@pytest.mark.parametrize("seed", range(60))
def test_random_networks_with_and_without_autocast(seed):
    model, x = random_network(seed)
    expected = bittrue.Simulator(model, x, "numpy").run(x)
    assert_same(on_gpu(model, x), expected)
    with torch.autocast(GPU):
        assert_same(on_gpu(model, x), expected)


def test_a_model_that_moves_between_devices():
    model, x = small_net(), torch.tensor(noise(4, 3, 8, 8)).float()
    expected = bittrue.Simulator(model, x, "numpy").run(x)
    for device in ("cpu", GPU, "cpu"):
        assert_same([model.to(device)(x.to(device)).detach().cpu().numpy()], expected)


def test_every_call_takes_a_model_and_inputs_on_the_gpu(tmp_path):
    model, values = small_net(), noise(4, 3, 8, 8)
    expected = bittrue.Simulator(model, values, "numpy").run(values)
    model, x = model.to(GPU), torch.tensor(values).float().to(GPU)
    for engine in ("onnxruntime", "torch", "numpy"):
        assert_same(bittrue.Simulator(model, x, engine).run(x), expected)
    for mode in ("full", "integer"):
        bittrue.export(model, x, tmp_path / "net.onnx", mode)
        assert_same(run_onnx(tmp_path / "net.onnx", values), expected)
        assert bittrue.compare(model, x, tmp_path / "net.onnx", inputs=x)
    labels = torch.tensor(expected[0].argmax(1)).to(GPU)
    assert bittrue.evaluate(model, x, [(x, labels)]).top1 == 1
    bittrue.golden.record(model, x, tmp_path / "golden")
    assert bittrue.golden.check(tmp_path / "golden", model=small_net())
    assert is_on_gpu(model)


def float_net():
    def function(self, x):
        x = self.a(x)
        return self.fc(self.pool(self.add(self.b(x), x)).flatten(1))

    use(simulate=False)
    return Net(
        function,
        a=ai8x.FusedConv2dBNReLU(3, 64, 3, padding=1, bias=True),
        b=ai8x.FusedConv2dReLU(64, 64, 3, padding=1, bias=True),
        add=ai8x.Add(),
        pool=ai8x.FusedAvgPoolConv2d(64, 4, 3, pool_size=3, pool_stride=3, padding=1),
        fc=ai8x.Linear(64, 5, bias=True),
    )


def thresholds(model):
    return {name: x.item() for name, x in model.state_dict().items() if name.endswith(("threshold", "final_scale"))}


@pytest.mark.parametrize("weight_bits", [8, 4])
@pytest.mark.parametrize("batches_on", ["cpu", GPU])
def test_what_training_computes_on_the_gpu_is_what_the_chip_computes(weight_bits, batches_on, tmp_path):
    values = noise(64, 3, 12, 12)
    x, on_cpu = torch.tensor(values) / 128, float_net()
    model, before = copy.deepcopy(on_cpu).to(GPU), copy.deepcopy(on_cpu).to(GPU)
    policy, batches = {"weight_bits": weight_bits}, x.to(batches_on).split(16)
    optimizer = bittrue.prepare_qat(model, batches, policy, torch.optim.Adam(model.parameters()))
    bittrue.prepare_qat(on_cpu, x.split(16), policy)
    assert thresholds(model) == thresholds(on_cpu)
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(x.to(GPU)).square().mean().backward()
        optimizer.step()
    assert is_on_gpu(model)
    assert not torch.equal(model.b.op.weight.cpu(), on_cpu.b.op.weight)

    expected = bittrue.Simulator(model, values, "numpy").run(values)
    assert_same([128 * y for y in on_gpu(model.eval(), x)], expected)
    assert_same([128 * y for y in on_gpu(model.train(), x)], expected)
    model.eval()
    with torch.autocast(GPU):
        assert_same([128 * y for y in on_gpu(model, x)], expected)
    here, there = (bittrue.quantize(m).checkpoint["state_dict"] for m in (model, copy.deepcopy(model).cpu()))
    assert all(torch.equal(here[key], there[key]) for key in there)
    assert len(bittrue.sensitivity(before, model, batches).layers) >= 4


def test_the_vendors_calibration_sequence():
    x, on_cpu = torch.tensor(noise(32, 3, 12, 12)) / 128, float_net()
    moved = copy.deepcopy(on_cpu).to(GPU)
    for device, model in (("cpu", on_cpu), (GPU, moved)):
        ai8x.fuse_bn_layers(model)
        ai8x.pre_qat(model, [(x, None)], SimpleNamespace(device=device), {})
        ai8x.initiate_qat(model, {"weight_bits": 8})
    assert thresholds(moved) == thresholds(on_cpu)
    assert is_on_gpu(moved)


def test_conversion():
    plain = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)
    ).eval()
    x = torch.randn(64, 3, 8, 8)
    on_cpu = bittrue.convert(plain, x.split(16))
    result = bittrue.convert(plain.to(GPU), x.to(GPU).split(16))
    assert is_on_gpu(plain)
    integers = result.encode(x.to(GPU))
    np.testing.assert_array_equal(torch.as_tensor(integers).cpu(), on_cpu.encode(x))
    assert_same(*(bittrue.Simulator(found.model, integers).run(integers) for found in (result, on_cpu)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "number",
    [
        precision.FixedPoint(8, 4),
        precision.FixedPoint(16, 20),
        precision.FloatingPoint(5, 2),
        precision.FloatingPoint(8, 7),
        precision.BlockFloatingPoint(8),
        precision.BlockFloatingPoint(4, dim=0),
    ],
    ids=repr,
)
def test_number_formats(number, dtype):
    x = (torch.randn(512, 512).double() * 2.0 ** torch.randint(-140, 20, (512, 1))).to(dtype)
    x[0, :4] = torch.tensor([float("inf"), -float("inf"), float("nan"), 0])
    nearest = precision.Quantizer(number, forward_rounding="nearest")
    np.testing.assert_array_equal(nearest(x.to(GPU)).cpu().double(), nearest(x).double())
    drawn = precision.Quantizer(number)(x.to(GPU))
    assert (drawn.device.type, drawn.dtype) == (GPU, dtype)
    if not isinstance(number, precision.BlockFloatingPoint):  # whose step can change with its rounded maximum
        np.testing.assert_array_equal(nearest(drawn.cpu()).double(), drawn.cpu().double())
