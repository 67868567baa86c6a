"""An encoding's steps against torch's own, and its stored form."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue.conversion.encoding import decoded_tensor, host_steps
from bittrue.graph.encoding import Encoding, InputEncoding, OutputDecoding, Pick
from bittrue.graph.encoding.host_calls import DEFINITIONS
from bittrue.layers.capture.graph_module import Call

from helpers.common import DATA

CALLS = [
    *(Call(f"F.{name}") for name in ("sigmoid", "logsigmoid", "tanh", "hardsigmoid", "hardswish", "silu", "selu")),
    *(Call(f"F.{name}") for name in ("mish", "softsign", "gelu", "elu", "softplus", "normalize")),
    *(Call(f"torch.{name}") for name in ("exp", "log", "neg")),
    Call("F.softmax", (-1,)),
    Call("F.log_softmax", (), {"dim": 1}),
    Call("F.normalize", (3.0, 2)),
    Call("torch.argmax", (1, True)),
    Call("F.gelu", (), {"approximate": "tanh"}),
    Call("F.celu", (0.7,)),
    Call("F.leaky_relu", (0.2, False)),
    Call("F.softplus", (2, 3)),
    Call("torch.add", (0.1,), {"alpha": 3}),
    Call("torch.sub", (2,)),
    Call("torch.rsub", (1,)),
    Call("torch.mul", (0.3,)),
    Call("torch.div", (0.3,)),
    Call("torch.div", (2,), {"rounding_mode": "floor"}),
    Call("torch.div", (2,), {"rounding_mode": "trunc"}),
    Call("torch.clamp", (), {"max": 0.5}),
    Call("torch.flatten", (1,)),
    Call("torch.permute", ((0, 2, 1),)),
    Call("operator.getitem", ((slice(None), slice(None), [4, 0, 1]),)),
]

# As the first release with encodings stored them. Every later one must read this.
STORED = {
    "version": 1,
    "inputs": [
        {
            "shape": [2, 3],
            "scale": [0.5, 0.25],
            "origin": 1.0,
            "zero_point": 3,
            "ties": "away",
            "type": "int8",
            "layout": [
                {"pad": [[0, 0], [1, 0]], "value": [7, -7]},
                {"pick": [{"start": 0, "counts": [2, 2], "steps": [1, 2]}], "axis": 1},
                {"transpose": [1, 0]},
                {"reshape": [8]},
            ],
            "sensor": {"type": "uint8", "scale": 0.5, "offset": -1.0},
        }
    ],
    "outputs": [
        {"shape": [3], "scale": 0.5, "zero_point": 1, "host": [{"call": "argmax", "axis": 0, "keepdim": False}]}
    ],
}


def test_the_stored_form_keeps_its_meaning():
    encoding = Encoding.from_json(json.dumps(STORED))
    assert encoding.to_json() == STORED
    real = np.array([[[1.25, 0.75, 100], [1, 2, -100]]])
    assert encoding.encode(real).tolist() == [[7, -7, 2, 7, 4, 3, 127, -128]]
    assert encoding.decode([np.array([[0, 5, 2]])])[0].tolist() == [1]
    assert encoding.real(np.full((1, 2, 3), 4)).tolist() == [[[1] * 3] * 2]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["version"], 2),
        (["inputs", 0, "scale"], 0),
        (["inputs", 0, "scale"], [1, 2, 3]),
        (["inputs", 0, "origin"], float("nan")),
        (["inputs", 0, "zero"], 1),
        (["inputs", 0, "layout", 0, "value"], 200),
        (["inputs", 0, "layout", 0, "pad"], [[0, 0], [10**9, 0]]),
        (["inputs", 0, "layout", 1, "pick", 0, "start"], 2),
        (["inputs", 0, "layout", 1, "pick", 0, "counts"], [10**9, 10**9]),
        (["inputs", 0, "layout", 2, "transpose"], [0, 0]),
        (["inputs", 0, "layout", 3, "reshape"], [9]),
        (["outputs", 0, "host", 0, "call"], "eval"),
        (["outputs", 0, "host", 0, "axis"], 1),
        (["outputs"], None),
    ],
)
def test_a_damaged_encoding_is_refused(path, value):
    damaged = entry = copy.deepcopy(STORED)
    for key in path[:-1]:
        entry = entry[key]
    entry[path[-1]] = value
    with pytest.raises(bittrue.BittrueError):
        Encoding.from_json(damaged)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.function)
def test_a_host_call_is_torchs(call):
    output = torch.tensor(np.random.default_rng(0).integers(-128, 128, (4, 3, 5)), dtype=torch.float32)
    output.requires_grad_()
    decoding = OutputDecoding((3, 5), 0.05, -3, host=host_steps([call], (3, 5)))
    assert Encoding.from_json(Encoding((), (decoding,)).to_text()).outputs == (decoding,)
    expected = call((output + 3) * 0.05)
    found = decoded_tensor(decoding, output)
    assert np.array_equal(found.detach(), decoding(output.detach().numpy()), equal_nan=True)
    torch.testing.assert_close(found, expected, equal_nan=True)
    if expected.requires_grad and call.function != "torch.log":
        gradients = [torch.autograd.grad(y.square().sum(), output)[0] for y in (found, expected)]
        torch.testing.assert_close(*gradients)


def test_every_host_call_is_tested():
    assert {call.function.partition(".")[2] for call in CALLS} >= set(DEFINITIONS)


def test_ties_go_to_even_or_away_from_zero():
    halves = np.array([[-2.5, -1.5, -0.5, 0.5, 1.5, 0.49999997]])
    assert InputEncoding((6,), 1.0, ties="even")(halves).tolist() == [[-2, -2, 0, 0, 2, 0]]
    assert InputEncoding((6,), 1.0, ties="away")(halves).tolist() == [[-3, -2, -1, 1, 2, 0]]


def test_any_positions_can_be_picked():
    generator = np.random.default_rng(0)
    for _ in range(200):
        starts = generator.integers(0, 9, generator.integers(1, 6))
        positions = np.add.outer(starts, generator.integers(0, 3) * np.arange(generator.integers(1, 4))).ravel()
        assert np.array_equal(Pick.of_positions(0, positions.tolist()).positions(), positions)


def test_a_long_first_convolution_is_a_few_strides():
    sound = torch.randn(4, 1, 4000)
    result = bittrue.convert(nn.Conv1d(1, 2, 64, 32), [sound])
    assert len(result.encoding.to_text()) < 500
    integers = np.pad(result.inputs[0].quantize(sound.numpy())[:, 0], ((0, 0), (0, 32)))
    assert np.array_equal(result.encode(sound), integers.reshape(4, -1, 32).transpose(0, 2, 1))


def test_a_plain_file_has_the_encoding_of_its_ports():
    model = bittrue.load(DATA / "release-d5b9320" / "multipliers" / "net.tflite")
    (port,) = model.graph.inputs.values()
    integers = np.resize(np.arange(-128, 128), (1, *port.shape))
    assert np.array_equal(model.encoding.encode((integers - port.zero_point) * port.scale), integers)
    outputs = bittrue.Simulator(model).run(integers)
    last = model.graph.values[model.graph.outputs[0].tensor]
    assert np.allclose(model.encoding.decode(outputs)[0], (outputs[0].astype(int) - last.zero_point) * last.scale)
