import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x
from bittrue.exporter.onnx.integer.pairs import pairs_are_light
from bittrue.graph import interpreter, ops
from bittrue.layers.capture.captured import capture
from bittrue.simulator.engines.alignment import Preferences, align

from helpers.common import assert_same, bits, forward, noise, random_network, randomize, use


def outputs(graph, x):
    tensors = interpreter.run(graph, [x])
    return [tensors[output.tensor] for output in graph.outputs]


def convolutions(graph):
    return [node.op for node in graph.nodes if isinstance(node.op, ops.Conv)]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("seed", range(80))
def test_alignment_changes_no_output(seed):
    model, x = random_network(seed)
    for layer in model.modules():
        if getattr(layer, "op", None) is not None and seed % 4:
            layer.op.weight.data[:, torch.rand(layer.op.weight.shape[1]) < seed % 4 / 3] = 0
    graph = capture(model, [x.shape[1:]]).graph
    for pairing in (True, False):
        assert_same(outputs(align(graph, Preferences(4, 8, pairing)), x), outputs(graph, x))
    assert_same(bittrue.Simulator(model, x).run(x), forward(model, x))


@pytest.mark.parametrize(
    ("weights", "channels"),
    [
        *[((sign * 64,) * 3, 4) for sign in (1, -1)],
        *[((sign * 85, sign * 86, sign * 85), 4) for sign in (1, -1)],
        *[((sign * 86, sign * 86, sign * 85), 8) for sign in (1, -1)],
        ((127, 127, -128), 4),
        ((-128, -128, 0), 4),
        ((-128, -128, -1), 8),
        ((-128, -128, -128), 8),
        ((127, 127, 127), 8),
    ],
)
def test_a_first_layer_is_spread_only_past_the_pair_bound(weights, channels):
    use()
    layer = ai8x.Conv2d(3, 5, 3, bias=False, **bits())
    layer.op.weight.data[:] = torch.tensor(weights).float()[:, None, None]
    layer.output_shift.data.fill_(-6)
    x = np.stack([np.full((3, 4, 4), 127), np.full((3, 4, 4), -128), *noise(8, 3, 4, 4)])
    (conv,) = convolutions(align(capture(layer, [(3, 4, 4)]).graph, Preferences(4, 8, True)))
    assert conv.weight.shape[:2] == (8, channels)
    assert np.abs(conv.weight[:, ::2].astype(int) + conv.weight[:, 1::2]).max() <= 128
    assert_same(bittrue.Simulator(layer, x).run(x), forward(layer, x))


def test_a_channel_is_dropped_only_if_all_its_weights_are_zero():
    use()
    model = randomize(
        nn.Sequential(ai8x.FusedConv2dReLU(4, 32, 1, **bits()), ai8x.FusedMaxPoolConv2d(32, 8, 3, **bits()))
    )
    model[1].op.weight.data[:, 8:] = 0
    for count in (8, 16):
        first, _ = convolutions(align(capture(model, [(4, 8, 8)]).graph, Preferences(4, 8, False)))
        assert len(first.weight) == count
        model[1].op.weight.data[7, 31, 2, 2] = 1


def test_the_engine_is_exact_whatever_this_cpu_does_with_pairs():
    use()
    layer, x = ai8x.Conv2d(16, 16, 3, bias=False, wide=True, **bits()), np.full((1, 16, 4, 4), 127)
    layer.op.weight.data.fill_(127)
    assert (bittrue.Simulator(layer, x).run(x)[0] == 127 * 127 * 144).all()


def test_large_batches_are_cut_without_a_trace():
    use()
    layers = [ai8x.FusedConv2dAbs(3, 64, 3, **bits()), ai8x.FusedAvgPoolConv2d(64, 8, 3, wide=True, **bits())]
    model, x = randomize(nn.Sequential(*layers)), noise(37, 3, 40, 40)
    expected = bittrue.Simulator(model, x, "numpy").run(x)
    assert_same(forward(model, x), expected)
    assert_same(bittrue.Simulator(model, x, threads=3).run(x), expected)
    with pytest.raises(bittrue.BittrueError, match="fractions"):
        bittrue.Simulator(model, x, threads=3).run(np.concatenate([x, x[:1] / 3]))


@pytest.mark.parametrize("pair", [(127, 1), (127, 2), (-128, 0), (-128, -1), (127, -128), (64, 64), (65, 64)])
@pytest.mark.parametrize("outputs", [3, 16])
def test_adjacent_channels_at_the_pair_bound(pair, outputs):
    """The second layer's channels cannot be moved, so it is on the fast kernel only as it stands."""
    use()
    model = nn.Sequential(ai8x.MaxPool2d(1), ai8x.Conv2d(8, outputs, 3, bias=False, **bits()))
    model[1].op.weight.data[:] = torch.tensor([*pair, *pair[::-1]] * 2).float()[:, None, None]
    model[1].output_shift.data.fill_(-7)
    x = np.concatenate([np.full((1, 8, 4, 4), 127), np.where(noise(40, 8, 4, 4) < -64, -128, 127)])
    assert pairs_are_light(convolutions(capture(model, [(8, 4, 4)]).graph)[0].weight) == (abs(sum(pair)) <= 128)
    for network in (model, model[1]):
        assert_same(bittrue.Simulator(network, x).run(x), forward(model, x))
