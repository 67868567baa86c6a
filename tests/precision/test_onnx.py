"""Nearest rounding in ONNX Runtime, through both of torch's exporters."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from bittrue.precision import BlockFloatingPoint, FixedPoint, FloatingPoint, Quantizer, lower, sequential_lower

from helpers.common import exporters, needs_dynamo, torch_export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

NUMBERS = [
    *(FixedPoint(*x) for x in [(8, 4), (1, 0), (21, 20), (300, 140), (4, 2, False), (8, 200)]),
    *(FloatingPoint(*x) for x in [(4, 3), (1, 0), (8, 23), (12, 1)]),
    *(BlockFloatingPoint(*x) for x in [(4, 0), (200, 0), (20, -1)]),
]


class Every(nn.Module):
    def __init__(self, numbers):
        super().__init__()
        self.quantizers = nn.ModuleList(Quantizer(number, forward_rounding="nearest") for number in numbers)

    def forward(self, x):
        return tuple(quantizer(x) for quantizer in self.quantizers)


def export(model, x, path, dynamo):
    batch = {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    torch_export(model.eval(), x, path, dynamo, input_names=["x"], **batch)


def assert_exact(model, path, *batches):
    for level in "ORT_ENABLE_ALL", "ORT_DISABLE_ALL":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        session = onnxruntime.InferenceSession(str(path), options)
        for x in batches:
            expected = model(x)
            expected = expected if isinstance(expected, tuple) else (expected,)
            for index, (found, wanted) in enumerate(zip(session.run(None, {"x": x.numpy()}), expected, strict=True)):
                np.testing.assert_array_equal(found, wanted.detach().numpy(), f"output {index}, {level}", strict=True)


def boundaries(dtype):
    """Rows for every power of two of the dtype: it, ties, and their neighbours, NaN and the infinities."""
    info = torch.finfo(dtype)
    exponents = range(math.frexp(info.smallest_normal * info.eps)[1] - 2, math.frexp(info.max)[1])
    units = torch.tensor([math.ldexp(1, exponent) for exponent in exponents], dtype=torch.float64)[:, None]
    factors = [1, 0.5, 0.75, 0.125, 0.375, 0.9375, 0.53125, 0.5 + 2**-9, 0.5 + 2**-24, 2**-19, 2**-199, 0, math.inf]
    x = (units * torch.tensor(factors, dtype=torch.float64)).to(dtype)
    inwards = x.nextafter(x.new_tensor(0))
    x = torch.cat([x, inwards.where(x.isfinite(), x), x.nextafter(x.new_tensor(math.inf)), inwards])
    return torch.cat([x, -x, torch.full_like(x[:, :1], math.nan)], 1)


@exporters
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.slow
def test_rounding_is_exact(dtype, dynamo, tmp_path):
    model, x = Every(NUMBERS), boundaries(dtype)
    export(model, torch.ones_like(x[:2]), tmp_path / "net.onnx", dynamo)
    assert_exact(model, tmp_path / "net.onnx", x, x[:1], torch.randn(50, x.shape[1]).to(dtype))


@exporters
@pytest.mark.parametrize("how", [lower, sequential_lower])
def test_a_lowered_model_exports(how, dynamo, tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5))
    for parameter in model.parameters():
        parameter.data = torch.randint(-8, 9, parameter.shape) / 8  # so that the sums are exact in any order
    for types, number in (
        ("conv", FixedPoint(8, 4)),
        ("activation", FloatingPoint(4, 2)),
        ("linear", BlockFloatingPoint(6)),
    ):
        model = how(model, [types], number, number, "nearest", "stochastic")
    x = torch.randint(-32, 32, (9, 1, 8, 8)) / 16
    export(model, x[:2], tmp_path / "net.onnx", dynamo)
    assert_exact(model, tmp_path / "net.onnx", x, x[:1])


@exporters
def test_a_scalar_exports(dynamo, tmp_path):
    model, x = Every([FixedPoint(60, 40), BlockFloatingPoint(30)]).eval(), torch.tensor(0.1, dtype=torch.float64)
    torch_export(model, x, tmp_path / "net.onnx", dynamo, input_names=["x"])
    assert_exact(model, tmp_path / "net.onnx", x, x * 1e200)


@needs_dynamo
def test_a_program_from_torch_export_converts(tmp_path):
    model, x = Every([FloatingPoint(4, 3), BlockFloatingPoint(4, 0)]).eval(), boundaries(torch.float32)
    torch.onnx.export(torch.export.export(model, (x,)), f=tmp_path / "net.onnx", verbose=False)
    assert_exact(model, tmp_path / "net.onnx", x)


@exporters
def test_stochastic_rounding_is_refused(dynamo, tmp_path):
    with pytest.raises(Exception, match="stochastic rounding cannot be exported"):
        export(Quantizer(FixedPoint(8, 4)), torch.ones(2, 3), tmp_path / "net.onnx", dynamo)
    assert not list(tmp_path.iterdir())
