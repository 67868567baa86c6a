"""The rest of the ai8x interface: a layer's parts, single thresholds, export in training, and old scripts."""

import copy
import inspect
import io
import types

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import (
    Net,
    assert_same,
    bits,
    exporters,
    forward,
    needs_shared,
    noise,
    reference,
    run_onnx,
    torch_export,
    use,
)

X = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
MODES = [(85, False, False), (85, True, False), (87, False, True), (87, True, True), (84, False, False)]


def both(mode):
    for library in (ai8x, reference()):
        library.set_device(*mode, verbose=False)
    return ai8x, reference()


def result_and_gradient(function, x, *more):
    x = x.clone().requires_grad_()
    y = function(x * 1, *more)
    if not y.requires_grad:
        return [y.numpy()]
    y.sum().backward()
    return [y.detach().numpy(), x.grad.numpy()]


@needs_shared
def test_every_public_name_is_there_with_its_parameters():
    theirs = {name: x for name, x in vars(reference()).items() if getattr(x, "__module__", "") == "reference_ai8x"}
    assert len(theirs) > 130
    for name, value in theirs.items():
        if name[0] != "_" and name != "dev":
            assert name in ai8x.__all__
            if inspect.isfunction(value):
                assert list(inspect.signature(getattr(ai8x, name)).parameters) == [*inspect.signature(value).parameters]


CALLS = {
    **dict.fromkeys(["AvgPoolFloor", "FloorONNX", "RoundQat", "FloorQat", "One", "OutputScale", "WeightScale"], ()),
    **dict.fromkeys(["Scaler", "ScalerONNX", "ID3", "OutputShiftPassthrough"], (torch.tensor([2.5]),)),
    "RoundQatONNX": (),
}


@needs_shared
@pytest.mark.parametrize("mode", MODES)
def test_parts_equal_the_references(mode):
    libraries = both(mode)

    def require_same(make, *more):
        assert_same(*(result_and_gradient(make(library), X * 3, *more) for library in libraries))

    for name, more in CALLS.items():
        require_same(lambda library, name=name: getattr(library, name)(), *more)
    for name in ("FloorFunction", "AvgPoolFloorFunction", "RoundFunction", "QuantizationFunction"):
        require_same(lambda library, name=name: getattr(library, name).apply)
    for arguments in ((4,), (1, 0), (-3, 1), (8, 2)):
        require_same(lambda library: library.QuantizationFunction.apply, *arguments)
    for activation in (None, "ReLU", "Abs")[: 2 if mode[0] == 84 else 3]:
        require_same(lambda library, activation=activation: library.get_activation(activation))
    flags = [(False, False), (True, False), (False, True), (True, True)]
    makers = [("quantize_clamp", (wide, *flag, width)) for wide in (False, True) for flag in flags for width in (2, 8)]
    makers += [("quantize_clamp_pool", (kind, *flag)) for kind in ("Avg", "Max", None) for flag in flags]
    makers += [("quantize_clamp_parameters", widths) for widths in ((0, 0), (8, 8), (4, 8), (1, 2))]
    for name, arguments in makers:
        for ours, theirs in zip(*(getattr(library, name)(*arguments) for library in libraries), strict=True):
            for scale in (1, 100, 1e3 if name.endswith("pool") else 1e9):
                assert_same(result_and_gradient(ours, X * scale), result_and_gradient(theirs, X * scale))
    for name, arguments in (("OutputShiftLimit", (0.9,)), ("OutputShiftLimit", ()), ("OutputShiftONNX", ())):
        for scale in (1, 1e-3, 1e-9, 1e9):
            assert torch.equal(*(getattr(x, name)(*arguments)(X * scale, None) for x in libraries))
    ours, theirs = (getattr(x, f"DevAI{mode[0]}")(*mode[1:]) for x in libraries)
    assert {name: getattr(ours, name) for name in vars(theirs)} == vars(theirs)
    assert str(ours) == str(theirs)
    assert isinstance(ai8x.dev, type(ours)) and isinstance(ai8x.dev, ai8x.Device)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("name", ["Quantize", "Floor", "FloorQat", "RoundQat", "OutputScale", "WeightScale"])
def test_a_variant_for_onnx_exports_what_its_original_computes(name, simulate, tmp_path):
    use(simulate=simulate)
    x = torch.arange(-20.0, 20)[None] if "Scale" in name else torch.arange(-600, 600)[None] / (1 if simulate else 256)
    torch_export(getattr(ai8x, f"{name}ONNX")(), x, tmp_path / "net.onnx", dynamo=False)
    assert_same(run_onnx(tmp_path / "net.onnx", x), [getattr(ai8x, name)()(x).numpy()])


@pytest.mark.parametrize(("round_avg", "expected"), [(False, [-2, -1, 0, 0, 1, 2]), (True, [-3, -2, -1, 1, 2, 3])])
def test_averages_round_as_the_chips(round_avg, expected):
    for simulate, unit in ((True, 1), (False, 128)):
        use(simulate=simulate, round_avg=round_avg)
        rounding, _ = ai8x.quantize_clamp_pool("Avg", True)
        assert (rounding(torch.arange(-2.5, 3) / unit) * unit).tolist() == expected


@pytest.mark.parametrize("width", [1, 4, 8])
@pytest.mark.parametrize("wide", [False, True])
def test_a_layers_parts_compute_what_it_does(width, wide):
    use(simulate=False)
    layer, x = ai8x.FusedAvgPoolConv2d(3, 4, 3, wide=wide, **bits(width)), torch.tensor(noise(2, 3, 8, 8)) / 128
    keys = list(layer.state_dict())
    shift = layer.calc_out_shift(torch.cat([layer.op.weight.flatten(), layer.op.bias]), layer.output_shift)
    weight = layer.clamp_weight(layer.quantize_weight(layer.op.weight * layer.calc_weight_scale(shift)))
    bias = layer.clamp_bias(layer.quantize_bias(layer.op.bias * layer.calc_weight_scale(shift)))
    y = layer._conv_forward(layer.clamp_pool(layer.quantize_pool(layer.pool(x))), weight, bias)
    y = y if wide else layer.scale(y, layer.calc_out_scale(shift))
    assert torch.equal(layer.clamp(layer.quantize(layer.activate(y))), layer(x))
    assert list(layer.state_dict()) == keys


def test_a_wide_output_in_training_is_float32_while_that_holds_it():
    use()
    layer = ai8x.Linear(2048, 1, wide=True, **bits())
    layer.op.weight.data.fill_(127)
    x = torch.full((1, 2048), 127.0)
    x[0, 0] = 126
    assert layer(x * 0 + 1).dtype == torch.float32
    assert layer(x).item() == 127 * (127 * 2048 - 1)


@pytest.mark.parametrize("method", ["linear", "lower"])
def test_quantile(method):
    for count in (1, 2, 7, 1000):
        for q in (0, 0.43, 0.5, 0.992, 1):
            x = torch.randn(count, 3)
            assert torch.equal(ai8x.quantile(x, q, method), torch.quantile(x, float(q), interpolation=method))


def test_dev_can_be_assigned():
    ai8x.dev = ai8x.DevAI87(True, False)
    assert ai8x.DepthwiseConv2d(4, 4, 3).setting.simulate


@needs_shared
@pytest.mark.parametrize("scale", [0.01, 1, 30])
def test_one_modules_threshold(scale):
    steps = []
    for library in both(MODES[0]):
        module = nn.Identity()
        library.register_hist_hooks(module)
        for x in torch.randn(3, 5000, generator=torch.Generator().manual_seed(1)) * scale:
            module(x)
        library.release_hist_hooks(module)
        module(X * 1e6)
        library.init_threshold_module(module, 8.0)
        widest = float(module.activation_threshold)
        error = float(library.calc_q_error(module, widest / 4, 8))
        library.calc_threshold(module, bits=4)
        steps.append([widest, round(np.log10(error), 1), float(module.activation_threshold)])
        assert_same(library.histogram(X, 7), reference().histogram(X, 7))
    assert steps[0] == steps[1]


def trained_model(stage):
    def function(self, x):
        y = self.a(x)
        return self.fc(self.c(self.add(y, self.b(y))).flatten(1))

    use(simulate=False)
    layers = {"a": ai8x.FusedConv2dBNReLU(3, 4, 3, padding=1), "b": ai8x.FusedConv2dAbs(4, 4, 1), "add": ai8x.Add()}
    model = Net(function, **layers, c=ai8x.FusedAvgPoolConv2dReLU(4, 4, 1), fc=ai8x.Linear(64, 3, wide=True))
    if stage == "QAT":
        bittrue.prepare_qat(model, [noise(16, 3, 8, 8) / 128], {"shift_quantile": 0.9})
    elif stage == "template":
        ai8x.fuse_bn_layers(model)
        ai8x.initiate_qat(model, {"weight_bits": 4}, export=True)
    elif stage == "QAT, not folded":
        with pytest.warns(bittrue.BittrueWarning):
            ai8x.initiate_qat(model, {"weight_bits": 4, "shift_quantile": 0.9})
    return model.eval()


@exporters
@pytest.mark.parametrize("simplify", [False, True])
@pytest.mark.parametrize("stage", ["float", "template", "QAT", "QAT, not folded"])
@pytest.mark.slow
def test_a_model_in_training_exports(stage, simplify, dynamo, tmp_path):
    model, x = trained_model(stage), noise(2, 3, 8, 8) / np.float32(128)
    expected = forward(model, x)
    ai8x.onnx_export_prep(model, simplify=simplify)
    if not simplify or "QAT" not in stage:
        assert_same(forward(model, x), expected)
    expected = forward(model, x)
    torch_export(model, torch.tensor(x), tmp_path / "net.onnx", dynamo)
    found = run_onnx(tmp_path / "net.onnx", x)
    if stage == "QAT" and not simplify:
        assert_same(found, expected)
    else:  # float arithmetic, which nothing calls exact
        assert np.abs(found[0] - expected[0]).max() < 1e-4 * np.abs(expected[0]).max()


@pytest.mark.parametrize("stage", ["float", "template", "QAT"])
def test_an_export_shows_the_operations_that_a_template_is_written_from(stage):
    """The vendor's YAML writer reads these operators, and takes every Add for an element-wise layer."""
    model, stream = trained_model(stage), io.BytesIO()
    ai8x.onnx_export_prep(model)
    torch_export(model, torch.zeros(1, 3, 8, 8), stream, dynamo=False)
    read = {"Conv", "Gemm", "MatMul", "Add", "Sub", "AveragePool", "Abs", "Relu"}
    found = [x.op_type for x in onnx.load_from_string(stream.getvalue()).graph.node if x.op_type in read]
    assert found[:-1] == ["Conv", "Relu", "Conv", "Abs", "Add", "AveragePool", "Conv", "Relu"]


@pytest.mark.filterwarnings("error:initiate_qat")
def test_qat_without_calibration_warns_and_the_remedy_works():
    model, policy = trained_model("float"), {"weight_bits": 8}
    ai8x.fuse_bn_layers(model)
    with pytest.warns(bittrue.BittrueWarning, match="never calibrated.*ai8x.pre_qat"):
        ai8x.initiate_qat(copy.deepcopy(model), policy)
    ai8x.pre_qat(model, [(torch.zeros(2, 3, 8, 8), None)], types.SimpleNamespace(device="cpu"), policy)
    ai8x.initiate_qat(model, policy)
    resumed = trained_model("template")
    resumed.load_state_dict(model.state_dict())
    ai8x.initiate_qat(resumed, policy)
    assert resumed.a.is_quantization_aware


@pytest.mark.filterwarnings("error:initiate_qat")
def test_a_model_that_saturated_in_float_needs_no_calibration():
    use(simulate=False)
    layer = ai8x.Conv2d(3, 3, 1)
    layer.init_module(None, None, False, True, 1.0)
    assert layer(torch.full((1, 3, 1, 1), 99.0)).abs().max() <= 1
    ai8x.initiate_qat(layer, {"weight_bits": 8})


def test_a_layer_built_from_the_parts_trains():
    class Own(nn.Linear):
        def __init__(self):
            super().__init__(50, 1)
            self.rounding, self.saturation = ai8x.quantize_clamp(False, True, True)

        def forward(self, x):
            return self.saturation(self.rounding(super().forward(x)))

    use(simulate=False)
    model, target = Own(), torch.tensor([[0.5], [-0.25], [0], [0.125]])
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(200):
        optimizer.zero_grad()
        (model(X / 4) - target).square().mean().backward()
        optimizer.step()
    assert torch.equal(model(X / 4), target)


@pytest.mark.parametrize("round_avg", [False, True])
@pytest.mark.parametrize("size", [3, 7, 14, 16])
def test_an_exported_average_in_qat_is_exact_for_every_sum(size, round_avg, tmp_path):
    use(simulate=False, round_avg=round_avg)
    layer, area = ai8x.AvgPool2d(size, **bits()).eval(), size * size
    sums = np.arange(-128 * area, 127 * area + 1)
    x = (sums[:, None] // area + (np.arange(area) < sums[:, None] % area)).reshape(1, -1, size, size) / np.float32(128)
    expected = np.sign(sums) * ((2 * np.abs(sums) + area * round_avg) // (2 * area)) / 128
    ai8x.onnx_export_prep(layer)
    torch_export(layer, torch.tensor(x).float(), tmp_path / "net.onnx", dynamo=False)
    assert_same([run_onnx(tmp_path / "net.onnx", x)[0].ravel()], [expected])
