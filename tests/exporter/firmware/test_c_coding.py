"""`net_encode` and `net_decode` against Python, bit for bit."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue.exporter.firmware import host_calls, loops, sources
from bittrue.exporter.firmware.program import DeviceOutput, ModelOutput, Program, Runtime
from bittrue.exporter.firmware.selection import Selection
from bittrue.graph.encoding import Encoding, HostCall, InputEncoding, OutputDecoding, Pad, Pick, Sensor, Transpose
from bittrue.graph.encoding.host_calls import DEFINITIONS
from bittrue.targets.max7800x.firmware.answers import unload_order

from helpers import c_programs as c
from helpers.conversion import CASES, lively

pytestmark = [c.needs_compiler, pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")]

ONE_NUMBER = OutputDecoding((1,), 1.0)


def sources_of(inputs, outputs=(ONE_NUMBER,), output_type="int8"):
    """The C of an encoding that no model has."""
    encoding = Encoding(tuple(inputs), tuple(outputs))
    tensors = tuple(DeviceOutput(output_type, math.prod(y.shape), "a tensor") for y in outputs)
    selections = tuple(ModelOutput(Selection.whole(y.shape, index)) for index, y in enumerate(outputs))
    program = Program("a test", encoding, tensors, selections, has_own_order=False)
    return sources.write(program, Runtime("", "", {}, "a tensor"), None, "net")


def compiled(folder, inputs, outputs=(ONE_NUMBER,), output_type="int8", options=()):
    for name, text in sources_of(inputs, outputs, output_type).files.items():
        (folder / name).write_text(text)
    return c.library(folder, options=options)


def encoded_in_c(function, encoding, x):
    return c.apply(function, x, math.prod(encoding.encoded_shape), encoding.dtype)


ENCODINGS = [
    InputEncoding((700,), 0.25),
    InputEncoding((700,), 0.25, zero_point=-3, ties="away"),
    InputEncoding((700,), 0.0123, origin=0.37),
    InputEncoding((700,), 1 / 255, zero_point=-128, ties="away"),
    InputEncoding((700,), 0.3, zero_point=131, ties="away", dtype="uint8"),
    InputEncoding((700,), 3e-5, ties="away", dtype="int16"),
    InputEncoding((700,), 0.5, zero_point=7, ties="away", dtype="int32"),
    InputEncoding((3, 9, 8), [0.017, 0.5, 3.1], [0.1, -2.0, 77.7], layout=(Transpose((1, 2, 0)),)),
    InputEncoding(
        (9, 8, 3),
        [0.017, 0.5, 3.1],
        0.2,
        axis=2,
        layout=(Transpose((2, 0, 1)), Pad(((0, 0), (1, 2), (0, 3)), (5, -7, 5)), Pick.of_positions(2, [9, 0, 4, 4, 1])),
    ),
]


@pytest.mark.parametrize("options", [(), c.RECKLESS], ids=["plain", "reckless"])
def test_ties_and_saturation_are_pythons_whatever_the_compiler_may_do(options, tmp_path):
    built = compiled(tmp_path, ENCODINGS, options=options)
    for index, encoding in enumerate(ENCODINGS):
        function = built[f"net_encode{index}"]
        x = c.hard_inputs(encoding)
        c.assert_same_bits(encoded_in_c(function, encoding, x), c.flat([encoding(x)]))

    for index, encoding in enumerate(ENCODINGS[:7]):
        limits = np.iinfo(encoding.dtype)
        x = np.resize(np.float32([np.inf, -np.inf, np.nan, -np.nan]), (1, 700))
        found = encoded_in_c(built[f"net_encode{index}"], encoding, x)[0, :4]
        assert found.tolist() == [limits.max, limits.min, encoding.zero_point, encoding.zero_point]


SENSORS = [
    InputEncoding((3, 16, 16), 1 / 255, 128 / 255, sensor=Sensor("uint8", 1 / 255)),
    InputEncoding((3, 16, 16), 0.02, sensor=Sensor("uint8", [0.0171, -0.0175, 0.0174], [-2.1, 2.0, -1.8])),
    InputEncoding((256,), 0.011, zero_point=9, ties="away", sensor=Sensor("int8", 0.01)),
    InputEncoding((65536,), 0.003, ties="away", sensor=Sensor("int16", 1 / 32768)),
    InputEncoding((2, 65536), [0.003, 0.5], sensor=Sensor("int16", [1 / 32768, -1e-4], 0.1)),
    InputEncoding((65536,), 1 / 32768, ties="away", dtype="int16", sensor=Sensor("int16", 1 / 32768)),
    # These have too many levels for a threshold each.
    InputEncoding((65536,), 2**-14, ties="away", dtype="int16", sensor=Sensor("int16", 1 / 32767)),
    InputEncoding((65536,), 2**-15, ties="away", dtype="int16", sensor=Sensor("uint16", 1 / 30000, -0.7)),
    InputEncoding((2, 65536), 2**-12, ties="away", dtype="int16", sensor=Sensor("int16", [-3e-4, 7e3], [0.1, 2.0])),
    InputEncoding((20, 65536), 0.003, zero_point=5, sensor=Sensor("int16", [1.0123e-4 + k / 7e5 for k in range(20)])),
]


def test_every_reading_of_a_sensor_is_encoded_as_its_float_is(tmp_path):
    built = compiled(tmp_path, SENSORS)
    for index, encoding in enumerate(SENSORS):
        limits = np.iinfo(encoding.sensor.dtype)
        readings = np.resize(np.arange(limits.min, limits.max + 1), (1, *encoding.shape)).astype(limits.dtype)
        if len(encoding.shape) > 1:
            readings[0, 1] = np.roll(readings[0, 1], 5)
        expected = c.flat([encoding(encoding.real(readings))])
        c.assert_same_bits(encoded_in_c(built[f"net_encode{index}_sensor"], encoding, readings), expected)
        if encoding.shape[0] <= 4:
            pixels = np.moveaxis(readings, 1, -1)
            c.assert_same_bits(encoded_in_c(built[f"net_encode{index}_interleaved"], encoding, pixels), expected)

    text = (tmp_path / "net.c").read_text()
    body = text[text.index("void net_encode1_sensor") :].partition("\n}")[0]
    assert "float" not in body and "net_quantize" not in body


def test_a_sensor_that_gets_no_function_is_named():
    # Every other reading is a tie, and the negative ones round downwards.
    encoding = InputEncoding((4,), 2.0, ties="away", dtype="int16", sensor=Sensor("int16", 1.0))
    written = sources_of([encoding])
    assert "net_encode_sensor" not in written.files["net.h"]
    assert "There is no net_encode_sensor" in written.notes[0]


def test_the_name_of_a_call_that_is_left_out_stays_in_its_comment(tmp_path):
    compiled(tmp_path, ENCODINGS[:1], [OutputDecoding((1,), 1.0, left_out=("a */ b $net é",))])
    assert "goes on with a _/ b _net _." in (tmp_path / "net.h").read_text(encoding="ascii")


@pytest.mark.parametrize("options", [(), c.RECKLESS], ids=["plain", "reckless"])
def test_wide_outputs_are_rounded_to_float32_before_they_are_scaled(options, tmp_path):
    decodings = [OutputDecoding((500,), 1.234e-5), OutputDecoding((20, 25), 0.7, -12345, (Transpose((1, 0)),))]
    built = compiled(tmp_path, ENCODINGS[:1], decodings, "int32", options)
    outputs = [np.random.RandomState(0).randint(-(2**31), 2**31, (3, *y.shape)).astype(np.int32) for y in decodings]
    expected = c.flat([decoding(y) for decoding, y in zip(decodings, outputs)])
    c.assert_same_bits(c.apply(built.net_decode, c.as_structs(outputs), 1000, np.float32), expected)


def call(name, **options):
    return HostCall(name, {**DEFINITIONS[name].defaults, **options})


_NEEDED = {"axis": 1, "other": -0.3, "min": -1.5, "max": 2}
HOST_STEPS = [
    *(
        (call(name, **{key: _NEEDED[key] for key in DEFINITIONS[name].defaults if key in _NEEDED}),)
        for name in DEFINITIONS
    ),
    (call("softmax", axis=0),),
    (call("log_softmax", axis=2),),
    (call("normalize", p=1.0, axis=2),),
    (call("gelu", approximate="tanh"),),
    (call("div", other=0.7, rounding_mode="floor"),),
    (call("div", other=0.7, rounding_mode="trunc"),),
    (call("clamp", max=0.1),),
    (call("clamp", min=0.1),),
    (HostCall("softmax", {"axis": 1}, part=((0, 3), (1, 4), (2, 4))),),
    (HostCall("neg", part=((1, 2), (0, 4), (0, 5))), HostCall("softsign", part=((0, 3), (0, 4), (4, 5)))),
    (call("mul", other=0.1), call("add", other=0.3, alpha=3), call("rsub", other=1, alpha=0.7)),
    (call("neg"), Transpose((2, 0, 1)), call("argmax", axis=0, keepdim=True), call("mul", other=2)),
]


def test_the_hosts_calls_are_exact_or_labelled(tmp_path):
    decodings = [OutputDecoding((3, 4, 5), 0.043, 3, host=steps) for steps in HOST_STEPS]
    built = compiled(tmp_path, ENCODINGS[:1], decodings, options=["-O1", "-ffp-contract=fast", "-march=native"])
    y = np.random.RandomState(0).randint(-128, 128, (8, 3, 4, 5)).astype(np.int8)
    structs = c.as_structs([y] * len(decodings))
    found = c.apply(built.net_decode, structs, c.macro(tmp_path, "NET_Y_SIZE"), np.float32)
    header = (tmp_path / "net.h").read_text()
    for index, decoding in enumerate(decodings):
        expected = c.flat([decoding(y)]).astype(np.float32)
        part = found[:, c.macro(tmp_path, f"NET_Y{index}_OFFSET") :][:, : expected.shape[1]]
        if f"NOT EXACT for output {index}:" in header:  # two C libraries may round a last bit differently
            is_number = np.isfinite(expected)
            np.testing.assert_array_equal(part[~is_number], expected[~is_number])
            np.testing.assert_array_max_ulp(part[is_number], expected[is_number], maxulp=1)
        else:
            c.assert_same_bits(np.ascontiguousarray(part), expected)
    assert host_calls.inexact_calls([call("softmax", axis=0), call("mul", other=2)]) == ["softmax"]

    dequantized = c.apply(built.net_dequantize, structs, 60 * len(decodings), np.float32)
    c.assert_same_bits(dequantized, c.flat([decoding.without_host()(y) for decoding in decodings]))


def visited(nest):
    rows = nest.starts
    for loop in nest.form:
        rows = (rows[:, None] + np.arange(loop.length)[:, None] * np.array(loop.steps)).reshape(-1, rows.shape[1])
    return rows


def test_loops_visit_any_rows_once():
    numbers = np.random.RandomState(0)
    for _ in range(200):
        positions = np.arange(60).reshape(3, 4, 5).transpose(numbers.permutation(3))
        positions = positions.take(numbers.randint(0, 3, numbers.randint(1, 9)), numbers.randint(3)).ravel()
        kept = np.flatnonzero(numbers.rand(len(positions)) < numbers.choice([0.5, 0.95, 1]))
        rows = np.stack([kept, positions[kept]], axis=1)
        found = np.concatenate([visited(nest) for nest in loops.nests_of(rows)])
        assert sorted(found.tolist()) == rows.tolist()


def converted(model, shape, device, folder):
    x = torch.randn(8, *shape) + 0.3
    result = bittrue.convert(lively(model), [x], device)
    bittrue.firmware(result, folder)
    return result, x.numpy()


def device_outputs(result, encoded):
    """What the device gives. For the chip, this is for a model that returns one layer as it is."""
    simulator = bittrue.Simulator(result.model, encoded)
    outputs = simulator.run(encoded)
    if result.device == "tflite-micro":
        return outputs, c.as_structs(outputs)
    last = list(result.outputs[0].raw_scales)[-1]
    integers = simulator.layers(encoded)[last]
    is_wide = integers.dtype != np.int8
    return outputs, integers.reshape(len(integers), -1)[:, unload_order(integers.shape[1:], is_wide)]


def check_conversion(name, device, folder):
    make, shape, _ = CASES[name]
    result, x = converted(make(), shape, device, folder)
    built = c.library(folder)
    (encoding,) = result.encoding.inputs
    x = np.concatenate([x, c.hard_inputs(encoding)])
    encoded = np.asarray(result.encode(x))
    c.assert_same_bits(encoded_in_c(built.net_encode, encoding, x), c.flat([encoded]))

    outputs, raw = device_outputs(result, encoded)
    expected = c.flat(result.without_tails().decode(outputs))
    decode = built.net_dequantize if result.encoding.outputs[0].host else built.net_decode
    c.assert_same_bits(c.apply(decode, raw, expected.shape[1], np.float32), expected)


LAYOUTS = [
    *("first 5x5", "first 7x4, strided", "first dilated", "first patches", "first long", "explicit padding"),
    *("reflection", "1d causal", "channels last", "normalized input", "sigmoid at the end"),
]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layouts_of_conversions_for_the_chip(name, tmp_path):
    check_conversion(name, "MAX78000", tmp_path)


@pytest.mark.parametrize("name", ["first 5x5", "first long", "channels last", "two outputs", "sigmoid at the end"])
def test_the_layouts_of_conversions_for_tflite_micro(name, tmp_path):
    check_conversion(name, "tflite-micro", tmp_path)


@pytest.mark.slow
def test_an_audio_models_layout_takes_a_few_lines(tmp_path):
    model = nn.Sequential(nn.Conv1d(1, 8, 400, 160, 200), nn.ReLU(), nn.Conv1d(8, 4, 3))
    result, x = converted(model, (1, 16000), "MAX78000", tmp_path)
    assert len((tmp_path / "net.c").read_text()) < 10_000
    found = encoded_in_c(c.library(tmp_path).net_encode, result.encoding.inputs[0], x)
    c.assert_same_bits(found, c.flat([result.encode(x)]))
