"""Each construct that conversion takes, against the float model itself on inputs that it has not seen."""

from contextlib import nullcontext

import pytest
import torch

import bittrue
from bittrue.layers.base import chip_layers

from helpers.common import assert_same
from helpers.conversion import CASES, decibels, lively

# What the warning says, where no layer can do the job.
OFF_THE_CHIP = {
    "much padding": "pads all sides alike",
    "constant map": "fewer weight bits",
    "padded max": "a reversal, upsampling, or a slice",
    "ceil_mode": "padding outside a convolution",
    "unequal strides": "the same on both axes",
    "decoder": "moves values between channels",
}


@pytest.mark.sampled(every=3)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_the_chip_follows_the_float_model_and_so_do_the_files(name, tmp_path):
    make, shape, layers = CASES[name]
    model, x = lively(make()), torch.randn(32, *shape)
    result = bittrue.convert(model, [torch.randn(64, *shape)])
    encoded = result.encode(x)
    outputs = bittrue.Simulator(result.model, encoded, "numpy").run(encoded)
    with torch.no_grad():
        expected, trained = model(x), result.predict(x)
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert len(expected) == len(outputs)
    assert min(decibels(wanted.numpy(), found) for wanted, found in zip(expected, result.decode(outputs))) > 27
    assert_same([y.numpy() for y in trained], result.decode(outputs))
    assert len(chip_layers(result.model)) == layers

    with pytest.warns(bittrue.BittrueWarning, match=OFF_THE_CHIP[name]) if name in OFF_THE_CHIP else nullcontext():
        result.save(tmp_path, x)
    assert (tmp_path / "network.yaml").exists() == (name not in OFF_THE_CHIP)
    loaded = bittrue.load(tmp_path / "model.py", tmp_path / "quantized.pth.tar", encoded)
    assert_same(bittrue.Simulator(loaded, encoded, "torch").run(encoded), outputs)
    written = {}
    exec((tmp_path / "model.py").read_text(), written)
    assert torch.equal(written["encode"](x), encoded)
    assert_same([y.numpy() for y in written["decode"](outputs)], result.decode(outputs))
