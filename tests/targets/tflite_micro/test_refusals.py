"""Files whose operands or options contradict their shapes, so that runtimes disagree on them."""

import numpy as np
import pytest

import bittrue

from helpers.int8_files import Maker

RESIZES = ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"]


@pytest.fixture
def maker():
    return Maker(0)


@pytest.fixture
def refusal(maker, tmp_path):
    def of(y):
        (tmp_path / "net.tflite").write_bytes(maker.content(y))
        with pytest.raises(bittrue.BittrueError) as caught:
            bittrue.load(tmp_path / "net.tflite")
        return str(caught.value)

    return of


@pytest.mark.parametrize("kind", RESIZES)
def test_a_resize_to_another_size_than_its_results(kind, maker, refusal):
    x = maker.input([1, 3, 3, 2])
    assert "resizes to (6, 6)" in refusal(maker.add(kind, [x, maker.integers([6, 6])], maker.like(x, [1, 4, 4, 2])))


@pytest.mark.parametrize("kind", RESIZES)
def test_a_resize_to_a_computed_size(kind, maker, refusal):
    x, other = maker.input([1, 3, 3, 2]), maker.input([6, 6])
    size = maker.add("SHAPE", [other], maker.tensor([2], "int32"), outType=2)
    assert size.name in refusal(maker.add(kind, [x, size], maker.like(x, [1, 1, 1, 2])))


def test_both_ways_to_align_a_resize(maker, refusal):
    x, options = maker.input([1, 3, 3, 2]), {"alignCorners": True, "halfPixelCenters": True}
    y = maker.add("RESIZE_BILINEAR", [x, maker.integers([3, 3])], maker.like(x), **options)
    assert "takes only one" in refusal(y)


@pytest.mark.parametrize("times", [0, 1, 4])
def test_a_depth_multiplier_that_is_not_the_weights(times, maker, refusal):
    x = maker.input([1, 3, 3, 4])
    weight, bias, y = maker.weighted(x, [1, 1, 1, 8], 3, [1, 3, 3, 8])
    maker.add("DEPTHWISE_CONV_2D", [x, weight, bias], y, strideH=1, strideW=1, depthMultiplier=times)
    assert f"depth multiplier of {times}" in refusal(y)


def test_an_index_with_a_negative_stride(maker, refusal):
    x, bounds = maker.input([1, 3, 4]), np.array([[0, 1, 0], [1, 2, 4], [1, -1, 1]])
    y = maker.add("STRIDED_SLICE", [x, *map(maker.integers, bounds)], maker.like(x, [1, 4]), shrinkAxisMask=2)
    assert "negative stride" in refusal(y)
