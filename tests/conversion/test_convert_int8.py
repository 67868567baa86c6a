"""Conversion for tflite-micro, against the float model and against tflite-micro itself."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn

import bittrue
from bittrue.conversion.from_onnx.operators import OPERATORS
from bittrue.files.tflite.reader import read_network
from bittrue.simulator.builds.hazards import hazards_of

from helpers.common import DATA, assert_same, exporters, run_onnx
from helpers.conversion import (
    CASES,
    IMAGE,
    MLPERF,
    after,
    block,
    conv,
    decibels,
    lively,
    loud,
    net,
    onnx_file,
    relu,
    same,
    seq,
    worst_decibels,
)
from helpers.int8_files import on_micro

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def gated(m, x):
    y = m.a(x)
    return m.c(y * F.hardsigmoid(m.b(y.mean((2, 3), keepdim=True))))


def detector_head(m, x):
    y = m.a(x).view(-1, 3, 6, 9, 10).permute(0, 1, 3, 4, 2)
    return torch.cat([y[..., :4] * 2, y[..., 4:].sigmoid()], -1)


def five_axes(m, x):
    y = F.pad(m.a(x).view(-1, 2, 3, 9, 10), (1, 0, 0, 1))
    return (y * y.mean((3, 4), keepdim=True).tanh() + y[:, :1]).softmax(2).clamp(0.25, 0.4)


ONLY_INT8 = {
    **{
        kind.__name__: (lambda kind=kind: seq(loud(same(), 3), kind(), same()))
        for kind in (nn.Sigmoid, nn.Tanh, nn.SiLU, nn.Hardswish, nn.LeakyReLU)
    },
    "prelu": lambda: seq(same(), nn.PReLU(4, -0.3), same()),
    "clamp": lambda: seq(loud(same(), 3), nn.Hardtanh(-0.5, 2), same()),
    "clamp beside larger values": lambda: net(
        lambda m, x: m.b(torch.cat([m.a(x).clamp(-1, 0.5), x], 1)), same(), conv(8, 4, 1)
    ),
    "gate": lambda: net(gated, same(), conv(4, 4, 1), same()),
    "broadcast": lambda: net(lambda m, x: m.b((y := m.a(x)) - y.mean(1, keepdim=True)), same(), same()),
    "maximum": lambda: net(lambda m, x: torch.minimum(torch.max(m.a(x), x), m.b(x)), same(), same()),
    "large kernels": lambda: after(conv(4, 8, (5, 3), (1, 2), (2, 0), (2, 1), groups=4), conv(8, 4, 4, padding="same")),
    "bilinear": lambda: after(
        nn.Upsample(scale_factor=2, mode="bilinear"), nn.Upsample((9, 12), mode="bilinear", align_corners=True)
    ),
    "padding that does not count": lambda: after(nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "transposed 4x4": lambda: after(
        nn.ConvTranspose2d(4, 4, 4, 2, 1), relu(), nn.ConvTranspose2d(4, 2, 3, 3, dilation=2)
    ),
    "softmax of pixels": lambda: seq(loud(same(), 2), nn.Softmax(1)),
    "linear on rows": lambda: after(nn.Linear(10, 5)),
    "depth to space": lambda: seq(conv(4, 12, 1), nn.PixelShuffle(2), conv(3, 4, 1)),
    "detector head": lambda: net(detector_head, conv(4, 18, 1)),
    "five axes": lambda: net(five_axes, conv(4, 6, 1)),
    "the input twice": lambda: net(lambda m, x: (m.a(x), x, x), same()),
}
EVERY = {name: case[:2] for name, case in CASES.items()} | {name: (make, IMAGE) for name, make in ONLY_INT8.items()}
# The model itself mixes up the axes in these.
TRANSPOSES = {
    "joined heads",
    "pixel shuffle",
    "upsampled and shuffled",
    "linear on rows",
    "space to depth",
    "depth to space",
}


def checked(result, x, folder):
    """The outputs, which must be tflite-micro's, and the file's operators. The file must have no hazard."""
    (path,), encoded = result.save(folder), result.encode(x)
    outputs = bittrue.Simulator(bittrue.load(path)).run(encoded)
    assert_same(outputs, on_micro(path.read_bytes(), [encoded.numpy()]))
    assert_same([y.detach().numpy() for y in result.predict(x)], result.decode(outputs))
    assert hazards_of(result.model) == []
    return outputs, read_network(path.read_bytes()).operators


@pytest.mark.parametrize("name", EVERY)
def test_each_construct(name, tmp_path):
    make, shape = EVERY[name]
    model, x = lively(make()), torch.randn(16, *shape)
    result = bittrue.convert(model, [torch.randn(64, *shape)], "tflite-micro")
    outputs, operators = checked(result, x, tmp_path)
    assert worst_decibels(model, result, x, outputs) > 28
    assert any(op.kind == "TRANSPOSE" for op in operators) == (name in TRANSPOSES)
    assert min(result.noise.values()) > 25


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("source", ["module", "script", "dynamo"])
@pytest.mark.parametrize("name", MLPERF)
def test_mlperf_tiny(name, source, tmp_path):
    if source == "dynamo" and torch.__version__ < "2.9":
        pytest.skip("this torch has one exporter")
    make, shape = MLPERF[name]
    model, x = lively(make()), torch.randn(4, *shape)
    given = model if source == "module" else onnx_file(model, x, tmp_path / "net.onnx", source == "dynamo")
    result = bittrue.convert(given, [torch.randn(32, *shape)], "tflite-micro")
    outputs, operators = checked(result, x, tmp_path)
    assert worst_decibels(model, result, x, outputs) > 25
    kinds = [op.kind for op in operators]
    assert kinds.count("PAD") == (name == "DS-CNN")  # whose 5 and 1 are not SAME
    assert {*kinds} <= {"PAD", "CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "RESHAPE"}
    first = next(op for op in operators if op.kind == "CONV_2D").inputs[1]
    assert len(first.scales) == first.shape[0]
    assert result.model.input_shapes == ((*shape[1:], shape[0]),)


def test_the_noise_that_is_reported_is_the_files():
    model, x = lively(seq(block(4, 8), nn.Flatten(), nn.Linear(720, 5))), torch.randn(32, *IMAGE)
    result = bittrue.convert(model, [x], "tflite-micro")
    measured = decibels(model(x).detach().numpy(), result.predict(x)[0].detach().numpy())
    assert list(result.noise) == ["layer0_0", "layer2"]
    assert result.noise["layer2"] == pytest.approx(measured, abs=0.01) == result.snr[0]


def test_layers_with_long_names_that_differ_at_the_end():
    model, x = nn.Sequential(), torch.randn(32, *IMAGE)
    for index in range(2):
        model.add_module(f"{'block' * 20}{index}", same())
    noise = bittrue.convert(model, [x], "tflite-micro").noise
    assert len(noise) == 2 and min(noise.values()) > 30


def test_an_image_keeps_its_bytes():
    x = torch.randint(0, 256, (16, *IMAGE))
    assert torch.equal(
        bittrue.convert(same(), [x / 255], "tflite-micro").encode(x / 255), (x - 128).permute(0, 2, 3, 1)
    )


def test_a_dead_channel_keeps_its_bias(tmp_path):
    model, x = same(), torch.randn(16, *IMAGE)
    model.weight.data[0], model.weight.data[1], model.bias.data[:2] = 0, 1e-12, 0.5
    result = bittrue.convert(model, [x], "tflite-micro")
    (y,) = result.decode(checked(result, x, tmp_path)[0])
    assert np.abs(y[:, :2] - 0.5).max() <= result.outputs[0].scale


def test_one_error_lists_all_that_is_refused():
    model = seq(same(), nn.RReLU(), nn.FractionalMaxPool2d(2, 4), net(lambda m, x: x.cumsum(2)), same())
    with pytest.raises(bittrue.BittrueError, match="(?s)for tflite-micro.*RReLU.*LeakyReLU.*FractionalMax.*cumsum"):
        bittrue.convert(model, [torch.randn(4, *IMAGE)], "tflite-micro")


QUANTIZERS = {
    "int8 by channel": {"per_channel": True},
    "uint8": {"activation_type": "QUInt8"},
    "symmetric": {"extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True, "DedicatedQDQPair": True}},
}


def quantized(folder, x, model=None, **options):
    """By ONNX Runtime, which drops each ReLU and ReLU6 that saturation can stand in for."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rows = iter([{"x": row[None].numpy()} for row in x])

        def get_next(self):
            return next(self.rows, None)

    model = model or seq(
        block(4, 8),
        net(lambda m, x: (m.a(x) + x).relu(), block(8, 8, activate=False)),
        *(nn.MaxPool2d(2), nn.ZeroPad2d((0, 1, 0, 1)), loud(conv(8, 8, 3, 2, groups=8), 30), nn.ReLU6()),
        *(nn.Flatten(), nn.Linear(32, 16), relu(), nn.Linear(16, 5)),
    )
    options = {key: quantization.QuantType[x] if isinstance(x, str) else x for key, x in options.items()}
    quantization.quantize_static(
        onnx_file(lively(model), x, folder / "float.onnx"), folder / "qdq.onnx", Reader(), **options
    )
    return model, folder / "qdq.onnx"


def on_runtime(path, x):
    return np.concatenate([run_onnx(path, row[None].numpy(), optimize=False)[0] for row in x])


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_qdq_file_keeps_its_scales_and_is_its_float_model_on_a_chip(kind, tmp_path):
    x = torch.randn(64, 4, 8, 8)
    model, path = quantized(tmp_path, x, **QUANTIZERS[kind])
    result = bittrue.convert(path, device="tflite-micro")
    outputs, operators = checked(result, x, tmp_path)
    other_kinds = [op.kind for op in operators if "CONV" not in op.kind and "FULLY" not in op.kind]
    assert [kind for kind in other_kinds if kind != "RESHAPE"] == ["ADD", "MAX_POOL_2D"]
    given = {
        x
        for tensor in onnx.load(path).graph.initializer
        if "scale" in tensor.name
        for x in numpy_helper.to_array(tensor).ravel()
    }
    assert {x for op in operators for tensor in (*op.inputs[:2], *op.outputs) for x in tensor.scales} <= given
    assert np.mean(np.abs(result.decode(outputs)[0] - on_runtime(path, x)) < result.outputs[0].scale / 2) > 0.9

    chip = bittrue.convert(path, [x])
    assert worst_decibels(model, chip, x, bittrue.Simulator(chip.model, chip.encode(x)).run(chip.encode(x))) > 27


HIDDEN = {
    "after a maximum": lambda: (nn.MaxPool2d(2), relu()),
    "after an average": lambda: (nn.AvgPool2d(2), relu()),
    "after a reshape": lambda: (nn.Flatten(2), relu(), nn.Unflatten(2, (8, 8))),
    "from 0 to 1": lambda: (nn.Hardtanh(0, 1),),
    "from -1 to 1": lambda: (nn.Hardtanh(),),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_activation_that_the_quantizer_left_out_is_put_back(name, tmp_path):
    x = torch.randn(64, 4, 8, 8)
    model, path = quantized(tmp_path, x, seq(loud(same(), 3), *HIDDEN[name](), same()))
    assert not {"Relu", "Clip"} & {node.op_type for node in onnx.load(path).graph.node}
    assert decibels(model(x).detach().numpy(), bittrue.convert(path, [x]).predict(x)[0].detach().numpy()) > 27


def test_scaling_the_pixels_gets_no_activation(tmp_path):
    x = torch.rand(64, 4, 8, 8) * 255
    model, path = quantized(tmp_path, x, net(lambda m, x: m.a(x * (1 / 255)), conv(4, 4, 5)))
    result = bittrue.convert(path, [x])
    assert len(result.noise) == 1
    assert decibels(model(x).detach().numpy(), result.predict(x)[0].detach().numpy()) > 27


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_a_slight_misreading_does_not_hide_in_a_qdq_files_rounding(device, monkeypatch, tmp_path):
    x = torch.randn(16, 4, 8, 8)
    _, path = quantized(tmp_path, x, same())
    monkeypatch.setitem(OPERATORS, "Conv", lambda call, conv=OPERATORS["Conv"]: conv(call) * 1.01)
    with pytest.raises(bittrue.BittrueError, match="differently from ONNX Runtime"):
        bittrue.convert(path, [x], device)


def test_input_channels_of_unlike_ranges_are_named_as_the_cause():
    ranges, layer = torch.tensor([1, 1, 200.0, 200]), nn.Linear(4, 4)
    x = torch.randn(64, 4) * ranges
    with pytest.warns(bittrue.BittrueWarning, match="first layer.*normalize them on the host"):
        bittrue.convert(net(lambda m, x: m.a(x / ranges), layer), [x], "tflite-micro")
    assert bittrue.convert(layer, [x / ranges], "tflite-micro").snr[0] > 30


@pytest.mark.parametrize("device", ["MAX78000", "tflite-micro"])
def test_a_calibration_of_one_value_is_refused(device):
    with pytest.raises(bittrue.BittrueError, match="every value of the calibration is 0"):
        bittrue.convert(same(), [torch.zeros(8, *IMAGE)], device)


@pytest.mark.parametrize("tail", [False, True])
def test_saturation_at_uneven_limits_is_kept_on_the_chip(tail, tmp_path):
    x = torch.randn(64, 4, 8, 8)
    body = seq(loud(same(), 3), nn.Hardtanh(-0.5, 2), same())
    _, path = quantized(tmp_path, x, net(lambda m, x: m.a(x).argmax(1), body) if tail else body)
    result = bittrue.convert(path, [x])
    expected = on_runtime(path, x)
    found = result.predict(x)[0].detach().numpy()
    assert np.mean(expected == found) > 0.95 if tail else decibels(expected, found) > 30
    result.save(tmp_path / "out", x)
    assert (tmp_path / "out" / "network.yaml").exists()


def test_a_softmax_of_many_classes_is_better_left_out():
    with pytest.warns(bittrue.BittrueWarning, match="apply it on the host"):
        bittrue.convert(seq(nn.Linear(4, 400), nn.Softmax(1)), [torch.randn(8, 4)], "tflite-micro")


@pytest.mark.parametrize("name", ["torch_ptq", "torch_qat", "brevitas8", "brevitas4"])
def test_other_quantizers(name, tmp_path):
    path, x = DATA / "onnx" / f"{name}.onnx", torch.randn(16, 3, 16, 16)
    if name.startswith("brevitas"):  # which leaves the last layer's result in float
        with pytest.raises(bittrue.BittrueError, match="Gemm.*gives its result no scale. Add --calibration"):
            bittrue.convert(path, device="tflite-micro")
    result = bittrue.convert(path, [x] if name.startswith("brevitas") else None, "tflite-micro")
    assert decibels(on_runtime(path, x), result.decode(checked(result, x, tmp_path)[0])[0]) > 30


@exporters
def test_an_exported_gate_and_resize(dynamo, tmp_path):
    model, x = seq(ONLY_INT8["gate"](), ONLY_INT8["prelu"](), ONLY_INT8["bilinear"]()), torch.randn(32, *IMAGE)
    result = bittrue.convert(onnx_file(model, x, tmp_path / "net.onnx", dynamo), [x], "tflite-micro")
    assert worst_decibels(model, result, x, checked(result, x, tmp_path)[0]) > 28
