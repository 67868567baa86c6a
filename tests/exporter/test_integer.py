"""Each fast form at the edge of the bound that chooses it, and on a CPU without VNNI."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x
from bittrue.exporter import integer
from bittrue.layers.capture import capture

from support import NETWORKS, SHARED, assert_same, bits, network, noise, outputs_of, random_network, run_onnx, use


def built(model, x):
    return integer.build(capture(model, [x.shape[1:]]).graph)


def operators(file):
    return [node.op_type for node in file.graph.node]


@pytest.mark.parametrize("activation", [None, "ReLU", "Abs"])
@pytest.mark.parametrize("dropped", [-8, 0, 1, 7, 13, 14, 15, 16])
def test_every_tie_and_its_neighbours_round_as_the_chip_does(dropped, activation):
    step = 2 ** max(dropped, 0)
    sums = (np.arange(-131, 131)[:, None] * step + step // 2 + np.array([-1, 0, 1])).ravel()
    coarse, fine = np.divmod(sums, 127)
    width = int(np.abs(coarse).max()) // 127 + 1
    spread = (coarse[:, None] + np.arange(width)) // width
    x = np.column_stack([fine, spread]).astype(np.int8)
    use()
    layer = ai8x.Linear(width + 1, 1, activation=activation, **bits())
    layer.op.weight.data = torch.tensor([[1.0] + [127.0] * width])
    layer.output_shift.data.fill_(7 - dropped)
    rounded = np.floor(sums / 2.0**dropped + 0.5).clip(-128, 127)
    expected = {None: rounded, "ReLU": rounded.clip(0), "Abs": np.abs(rounded).clip(max=127)}[activation]
    file = built(layer, x)
    assert ("QLinearConv" in operators(file)) == (dropped <= 14)
    assert_same(run_onnx(file, x), [expected[:, None]])


@pytest.mark.parametrize("rounding", [False, True])
@pytest.mark.parametrize("window", [(1, 1), (1, 2), (1, 7), (1, 13), (2, 7), (3, 5), (15, 15), (15, 16), (16, 16)])
def test_every_sum_of_an_average(window, rounding, tmp_path):
    area = window[0] * window[1]
    sums = np.arange(-128 * area, 127 * area + 1)
    x = ((sums[:, None] + np.arange(area)) // area).astype(np.int8).reshape(1, 1, -1, window[1])
    x = x.reshape(-1, *window).transpose(1, 0, 2).reshape(1, 1, window[0], -1)
    use(85, True, rounding)
    layer = ai8x.QuantizationAwareModule("Avg", pool=nn.AvgPool2d(window))
    expected = (np.sign(sums) * ((2 * np.abs(sums) + area * rounding) // (2 * area))).reshape(1, 1, 1, -1)
    assert_same(run_onnx(built(layer, x), x), [expected])
    assert_same(bittrue.Simulator(layer, x, "torch").run(x), [expected])


def saturating_cases():
    """Weights on both sides of the 16-bit pair bound, under the inputs that load a pair most."""
    use(87)
    for weight in (64, 65, -64, -65, 127, -128):
        for wide in (False, True):
            for layer, shape in (
                (ai8x.Conv2d(3, 16, 3, wide=wide, **bits()), (3, 6, 6)),
                (ai8x.Conv2d(16, 16, 3, wide=wide, **bits()), (16, 6, 6)),
                (ai8x.DepthwiseConv2d(16, 16, 3, wide=wide, **bits()), (16, 6, 6)),
                (ai8x.Linear(16, 16, wide=wide, **bits()), (16,)),
            ):
                layer.op.weight.data.fill_(weight)
                if layer.op.bias is not None:
                    layer.op.bias.data.zero_()
                layer.output_shift.data.fill_(-7)
                yield layer, np.stack([np.full(shape, 127), np.full(shape, -128), noise(*shape)]).astype(np.int8)


def test_pairs_of_products_do_not_saturate():
    for layer, x in saturating_cases():
        assert_same(run_onnx(built(layer, x), x), bittrue.Simulator(layer, x, "numpy").run(x))


RUN_FILES = """
import pathlib, sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for file in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    session = onnxruntime.InferenceSession(file, options)
    numpy.savez(file.with_suffix(".npz"), *session.run(None, {"input0": numpy.load(file.with_suffix(".npy"))}))
"""


@pytest.mark.skipif(not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86-64")
def test_exact_without_vnni(tmp_path):
    """valgrind offers AVX2 without VNNI, whatever the CPU has."""
    cases = [*saturating_cases(), *map(random_network, range(8))]
    expected = [bittrue.Simulator(model, x, "numpy").run(x) for model, x in cases]
    for model, answers in map(network, NETWORKS if (SHARED / "networks").is_dir() else ()):
        cases.append((model, answers["input"][1:2]))
        expected.append([y[1:2] for y in outputs_of(answers)])
    files = [built(model, x) for model, x in cases]
    # A file that leans on VNNI must fail here, or this test shows nothing.
    layer, x = cases[4 * 8 + 1]
    files.append(integer.build(capture(layer, [x.shape[1:]]).graph, saturating="none"))
    for index, (file, (_, inputs)) in enumerate(zip(files, [*cases, (layer, x)])):
        onnx.save(file, tmp_path / f"{index}.onnx")
        np.save(tmp_path / f"{index}.npy", inputs)
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", RUN_FILES, tmp_path], check=True)
    results = [list(np.load(tmp_path / f"{index}.npz").values()) for index in range(len(files))]
    for found, wanted in zip(results, expected):
        assert_same(found, wanted)
    assert not np.array_equal(results[-1][0], expected[4 * 8 + 1][0])
