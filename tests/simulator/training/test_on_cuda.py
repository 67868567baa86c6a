"""A trainable model on a GPU, with TF32 and the quickest of cuDNN's algorithms. The CPU says what is right."""

import copy

import pytest
import torch

import bittrue
from bittrue.graph import interpreter
from bittrue.layers.trainable import exact
from bittrue.layers.trainable.forward import ForwardPass, Signal

from helpers import int8_files, int16_files, quantized_exports, stateful_files
from helpers.common import assert_same
from helpers.random_graphs import random_case
from helpers.training import arrays, train

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("fastest_cuda_kernels"),
]
GPU = torch.device("cuda")


def test_every_operation_equals_the_interpreter():
    for seed in range(120):
        graph, batch, _ = random_case(seed)
        expected = interpreter.run(graph, batch)
        found = ForwardPass(graph, [Signal(exact.as_tensor(x, GPU)) for x in batch]).outputs()
        assert_same(arrays(y.exact for y in found), [expected[output.tensor] for output in graph.outputs])


def require_as_on_cpu(module, inputs):
    on_gpu = train(copy.deepcopy(module).to(GPU), tuple(torch.as_tensor(x).to(GPU) for x in inputs))
    on_gpu.reset()
    with torch.autocast("cuda"):
        outputs = on_gpu(inputs)
    assert all(y.is_cuda for y in outputs)
    assert_same(arrays(outputs), bittrue.Simulator(on_gpu).run(inputs))

    module.load_state_dict(on_gpu.state_dict())
    for each in (module, on_gpu):
        each.reset()
        each.zero_grad()
        sum(y.square().mean() for y in each(inputs)).backward()
    for expected, found in zip(module.parameters(), on_gpu.parameters(), strict=True):
        assert (found.grad.cpu() - expected.grad).norm() <= 0.02 * expected.grad.norm() + 1e-6


FILES = {
    "int8": (int8_files.small_network(0, "float32", [*int16_files.WEIGHTED, "SOFTMAX"]), int8_files.inputs_for),
    "int16": (int16_files.small_network(0, "int16", int16_files.WEIGHTED), int16_files.inputs_for),
    "lstm": (stateful_files.lstm(0), lambda content, count: (stateful_files.stream_for(content, count),)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_tflite_file(name, tmp_path):
    content, make_inputs = FILES[name]
    (tmp_path / "net.tflite").write_bytes(content)
    require_as_on_cpu(bittrue.trainable(tmp_path / "net.tflite", sequence=name == "lstm"), make_inputs(content, 16))


@pytest.mark.parametrize("name", quantized_exports.NAMES)
def test_a_quantized_onnx_file(name):
    (x,), _ = quantized_exports.answers(name)
    require_as_on_cpu(bittrue.trainable(quantized_exports.FOLDER / f"{name}.onnx"), (x,))


@pytest.mark.parametrize("device", ["tflite-micro", "MAX78000"])
def test_a_conversion(device):
    x = torch.randn(32, 3, 8, 8)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.ReLU(), torch.nn.Conv2d(64, 4, 3))
    result = bittrue.convert(model, [x], device)
    encoded = result.encode(x)
    module = train(bittrue.trainable(result).to(GPU), encoded.to(GPU))
    assert_same(arrays(module(encoded)), bittrue.Simulator(module).run(encoded))

    snr = result.snr
    result.model.to(GPU)
    result.predict(x.to(GPU))[0].square().mean().backward()
    torch.optim.Adam(result.model.parameters(), 0.01).step()
    assert result.snr[0] < snr[0]
