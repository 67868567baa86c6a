"""The interface and the training arithmetic, beside the vendor's library."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bittrue import ai8x

from helpers.common import bits, needs_shared, reference, use

pytestmark = needs_shared
LAYERS = [name for name in ai8x.__all__ if re.search("Conv|Linear|Pool.d", name)]


def both(device=87, simulate=False, round_avg=False):
    use(device, simulate, round_avg)
    reference().set_device(device, simulate, round_avg, verbose=False)


def recipe(name):
    if "Linear" in name:
        return (12, 5), {"bias": True}, (4, 12)
    shape = (4, 4, 20) if "1d" in name else (4, 4, 9, 10)
    if "Conv" not in name:
        return (3,), {"stride": 2}, shape
    return (4, 4, 3), {"padding": 1, **({"stride": 2} if "Transpose" in name else {})}, shape


def twins(name, **more):
    args, kwargs, shape = recipe(name)
    built = []
    for library in (ai8x, reference()):
        torch.manual_seed(1)
        built.append(getattr(library, name)(*args, **kwargs, **more))
    return *built, shape


def assert_same_step(ours, theirs, x):
    results = []
    for layer in (ours, theirs):
        leaf = x.clone().requires_grad_()
        y = layer(leaf)
        y.backward(torch.linspace(-1, 1, y.numel()).reshape(y.shape))
        results.append([y, leaf.grad, *(p.grad for p in layer.parameters() if p.requires_grad)])
    for found, wanted in zip(*results, strict=True):
        assert torch.equal(found, wanted)


def test_every_layer_class_is_there_with_its_relations():
    vendor = reference()
    bases = (vendor.QuantizationAwareModule, vendor.Eltwise, vendor.FusedSoftwareLinearReLU)
    classes = {name: kind for name, kind in vars(vendor).items() if isinstance(kind, type) and issubclass(kind, bases)}
    assert len(classes) == 77
    for name, kind in classes.items():
        for other, base in classes.items():
            assert issubclass(getattr(ai8x, name), getattr(ai8x, other)) == issubclass(kind, base), (name, other)


@pytest.mark.parametrize(
    "name",
    ["QuantizationAwareModule", "Conv1d", "Conv2d", "Linear", "MaxPool1d", "MaxPool2d", "AvgPool1d", "AvgPool2d",
     "Eltwise", "Add", "SoftwareLinear",
     "FusedSoftwareLinearReLU", "Clamp", "Quantize", "set_device", "update_model", "initiate_qat",
     "fuse_bn_layers", "onnx_export_prep", "normalize", "fold", "unfold_batch"],
)  # fmt: skip
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(library, name)).parameters.values() for library in (ai8x, reference()))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("mode", ["float", "qat", "simulate"])
def test_state_dicts(name, mode):
    both(simulate=mode == "simulate")
    ours, theirs, _ = twins(name, **({} if mode == "float" or "Software" in name else bits(4)))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for found, wanted in zip(ours.state_dict().values(), theirs.state_dict().values()):
        assert found.dtype == wanted.dtype
        assert torch.equal(found, wanted)


@pytest.mark.parametrize("name", [name for name in LAYERS if not name.endswith("PoolConv1dBNAbs")])
def test_float_outputs_and_gradients(name):
    both()
    ours, theirs, shape = twins(name)
    assert_same_step(ours, theirs, torch.randn(shape))


@pytest.mark.parametrize("name", [name for name in LAYERS if "Abs" not in name and "Software" not in name])
@pytest.mark.parametrize(("width", "quantile"), [(8, 1.0), (4, 0.9), (2, 0.985), (1, 0.5)])
def test_qat_outputs_and_gradients(name, width, quantile):
    both()
    ours, theirs, shape = twins(name, **({"wide": True} if name in ("Linear", "Conv1d") else {}))
    for library, layer in ((ai8x, ours), (reference(), theirs)):
        if "Transpose" not in name:
            library.fuse_bn_layers(layer)
        library.initiate_qat(layer, {"weight_bits": width, "shift_quantile": quantile})
        layer.activation_threshold.data.fill_(-1)
        layer.final_scale.data.fill_(2 if layer.op else 0)
    assert_same_step(ours, theirs, torch.randint(-128, 128, shape) / 128)
    assert_same_step(ours, theirs, torch.randn(shape))


@pytest.mark.parametrize("name", ["Add", "Sub"])
@pytest.mark.parametrize("qat", [False, True])
def test_eltwise(name, qat):
    both()
    ours, theirs = getattr(ai8x, name)(), getattr(reference(), name)()
    if qat:
        ai8x.initiate_qat(ours, {"weight_bits": 8})
        reference().initiate_qat(theirs, {"weight_bits": 8})
    operands = torch.randn(3, 2, 4, 5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert torch.equal(ours(*operands), theirs(*operands))


def test_software_linear_in_simulate_mode():
    both(84, simulate=True)
    ours, theirs, shape = twins("SoftwareLinear")
    state = {"op.weight": torch.randint(-128, 128, (5, 12)).float(), "op.bias": torch.randint(-999, 999, (5,)).float()}
    ours.load_state_dict(state)
    theirs.load_state_dict(state)
    x = torch.randint(-128, 128, shape).float()
    assert ours(x).abs().max() > 128
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("simulate", [False, True])
def test_small_modules_and_transforms(simulate):
    both(simulate=simulate)
    x, image = torch.randn(50) * 100, torch.rand(3, 8, 12)
    modules = [
        ("Quantize", 8),
        ("Quantize", 1),
        ("Quantize", -2),
        ("Quantize", 4, 2),
        ("Floor",),
        ("Round",),
        ("Clamp", -3, 4),
    ]
    for name, *args in modules:
        assert_same_step(getattr(ai8x, name)(*args), getattr(reference(), name)(*args), x)
    for name, *args in [
        ("normalize", SimpleNamespace(act_mode_8bit=simulate)),
        ("fold", 1),
        ("fold", 4),
        ("bayer_filter",),
    ]:
        assert torch.equal(getattr(ai8x, name)(*args)(image), getattr(reference(), name)(*args)(image))
    folded = torch.rand(2, 8, 3, 5)
    assert torch.equal(ai8x.unfold_batch(folded, 2), reference().unfold_batch(folded, 2))


@pytest.mark.parametrize("device", [84, 85, 87])
def test_dev(device):
    both(device)
    assert {key: getattr(ai8x.dev, key) for key in vars(reference().dev)} == vars(reference().dev)


@pytest.mark.parametrize("device", [84, 85, 87])
def test_constructors_accept_and_refuse_the_same(device):
    both(device)
    generator = torch.Generator().manual_seed(device)
    choices = {
        "kernel_size": [1, 3, 3, 3, 9, 9, 2, 10],
        "pooling": [None, None, "Max", "Avg"],
        "pool_size": [1, 2, 2, 4, 6, 17],
        "pool_stride": [None, 1, 2, 5, 17],
        "pool_dilation": [1, 1, 1, 2],
        "stride": [1, 1, 1, 2, 3, 4],
        "padding": [0, 0, 1, 2, 3],
        "dilation": [1, 1, 1, 5],
        "groups": [1, 1, 2],
        "in_channels": [4, 66],
        "activation": [None, "ReLU", "Abs"],
        "wide": [False, False, True],
        "batchnorm": [None, "Affine"],
        "bias": [True, True, False],
    }
    accepted = 0
    for name in ["Conv1d", "Conv2d", "ConvTranspose2d"] * 1500:
        kwargs = {
            key: options[torch.randint(len(options), (), generator=generator)] for key, options in choices.items()
        }
        outcomes = []
        for library, refusal in ((ai8x, ValueError), (reference(), AssertionError)):
            try:
                outcomes.append(isinstance(getattr(library, name)(out_channels=2, **kwargs), nn.Module))
            except refusal:
                outcomes.append(False)
        assert outcomes[0] == outcomes[1], (name, kwargs)
        accepted += outcomes[0]
    assert accepted > 20
