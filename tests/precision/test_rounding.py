"""The formats against QPyTorch's answers, and against their definitions in exact rational arithmetic."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
import torch

from bittrue import precision
from bittrue.files.errors import InputError
from bittrue.precision import BlockFloatingPoint, FixedPoint, FloatingPoint, Quantizer, rounding

from helpers.common import DATA

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
EACH = [FixedPoint(8, 4), FloatingPoint(4, 3), BlockFloatingPoint(6), BlockFloatingPoint(6, 0)]
FUNCTIONS = {
    FixedPoint: precision.fixed_point_quantize,
    FloatingPoint: precision.float_quantize,
    BlockFloatingPoint: precision.block_quantize,
}
KNOWN = dict(np.load(DATA / "number-formats.npz"))
TWO, HALF = Fraction(2), Fraction(1, 2)


def quantize(x, number, rounding="nearest"):
    return FUNCTIONS[type(number)](x, **vars(number), rounding=rounding)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual.double().numpy(), torch.as_tensor(expected).double().numpy(), strict=True)


def floor_log2(value):
    guess = value.numerator.bit_length() - value.denominator.bit_length()
    return guess if TWO**guess <= value else guess - 1


def definition(number, peak):
    """The step at a magnitude, the two ends of the range, and nearest rounding to an integer."""
    if isinstance(number, FixedPoint):
        step, count = TWO**-number.fl, 2 ** (number.wl - 1) if number.clamp else 2**6000
        return lambda _: step, (number.symmetric - count) * step, (count - 1) * step, round
    if isinstance(number, FloatingPoint):
        normal, high = TWO ** (2 - 2 ** (number.exp - 1)), (2 - TWO**-number.man) * 2 ** (2 ** (number.exp - 1))
        return (
            lambda size: TWO ** (floor_log2(max(size, normal)) - number.man),
            -high,
            high,
            lambda y: math.floor(y + HALF) if y > 0 else math.ceil(y - HALF),
        )
    step = TWO ** (floor_log2(peak) + 2 - number.wl) if peak else 1
    high = (2 ** (number.wl - 1) - 1) * step if peak else Fraction(0)
    return lambda _: step, -high, high, lambda y: math.floor(y + HALF)


def exact(x, number, to_integer=None):
    """What the definition gives, as float64: round first, then saturate."""
    if isinstance(number, BlockFloatingPoint) and number.dim != -1:
        blocks = [exact(block, BlockFloatingPoint(number.wl), to_integer) for block in x.unbind(number.dim)]
        return torch.stack(blocks, number.dim)
    values, info = x.flatten().tolist(), torch.finfo(x.dtype)
    peak = Fraction(max((abs(value) for value in values if math.isfinite(value)), default=0))
    step_at, low, high, nearest = definition(number, peak)

    def held_by_both(size):
        size = min(size, Fraction(info.max))
        spacing = TWO ** floor_log2(max(size, Fraction(info.smallest_normal))) * Fraction(info.eps)
        size -= size % spacing
        return size - size % step_at(size)

    low, high = -held_by_both(-low), held_by_both(high)

    def one(value):
        if not math.isfinite(value):
            return value if math.isnan(value) else float(high if value > 0 else low)
        step = step_at(abs(Fraction(value)))
        return float(min(max((to_integer or nearest)(Fraction(value) / step) * step, low), high))

    return torch.tensor([one(value) for value in values], dtype=torch.float64).reshape(x.shape)


def assert_follows_definition(x, number):
    found = quantize(x, number)
    assert found.dtype == x.dtype
    assert_equal(found, exact(x, number))
    drawn = quantize(x, number, "stochastic").double()
    assert_equal(drawn.isnan(), x.isnan())
    assert ((drawn == exact(x, number, math.floor)) | (drawn == exact(x, number, math.ceil)) | x.isnan()).all()


def around(values, dtype):
    """The values and their neighbours in the dtype, with both signs, and the special values."""
    x = torch.tensor([*values, 0, math.inf, torch.finfo(dtype).smallest_normal], dtype=torch.float64).to(dtype)
    x = torch.cat([x, x.nextafter(x.new_tensor(math.inf)), x.nextafter(x.new_tensor(0))])
    return torch.cat([x, -x, x.new_tensor([math.nan])])


def edges(dtype, *exponents):
    """Powers of two and ties near these exponents and at the ends of the dtype, and random bit patterns."""
    info = torch.finfo(dtype)
    ends = math.frexp(info.smallest_normal * info.eps)[1], math.frexp(info.smallest_normal)[1], math.frexp(info.max)[1]
    units = {e + near for e in (*exponents, *ends) for near in (-2, -1, 0) if ends[0] - 1 <= e + near < ends[2]}
    chosen = around([math.ldexp(m, e) for e in sorted(units) for m in (1, 1.25, 1.5, 1.9375)], dtype)
    return torch.cat([chosen, torch.randint(256, (60 * info.bits // 8,), dtype=torch.uint8).view(dtype)])


@pytest.mark.parametrize("name", [key.removesuffix("/input") for key in KNOWN if key.endswith("/input")])
def test_known_answers(name):
    kind = {"fixed": FixedPoint, "float": FloatingPoint, "block": BlockFloatingPoint}[name[:5]]
    number = kind(*map(int, re.findall(r"-?\d+", name)))
    x, trusted = torch.tensor(KNOWN[f"{name}/input"]), KNOWN[f"{name}/trusted"]
    assert trusted.any()
    np.testing.assert_array_equal(quantize(x, number).numpy()[trusted], KNOWN[f"{name}/expected"][trusted])
    assert_follows_definition(x, number)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "number",
    [
        *(FixedPoint(*x) for x in [(8, 4), (1, 0), (4, -3), (16, 0), (17, 0), (32, 16), (64, 8), (8, 28), (8, 152)]),
        *(FixedPoint(*x) for x in [(128, 0), (129, 0), (300, 140), (1, -127), (4, -126), (4, -128), (1, -1023)]),
        *(FixedPoint(*x) for x in [(3000, 1500), (8, 1078), (8, 2000), (8, -2000), (1025, 0)]),
        *(FixedPoint(4, fl, clamp=False) for fl in (2, 0, -1, -10, 200, -200)),
        *(FixedPoint(*x, symmetric=True) for x in [(8, 4), (1, 0), (40, 4)]),
    ],
    ids=str,
)
def test_fixed_point_edges(number, dtype):
    assert_follows_definition(edges(dtype, -number.fl, 2 - number.fl, number.wl - 1 - number.fl), number)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "exp, man",
    [
        *[(1, 0), (1, 3), (2, 1), (4, 3), (5, 0), (5, 10), (5, 30), (7, 200), (8, 0), (8, 7), (8, 22), (8, 23)],
        *[(8, 24), (9, 2), (11, 51), (11, 52), (12, 1), (3, 2000)],
    ],
)
def test_floating_point_edges(exp, man, dtype):
    top = 2 ** (exp - 1)
    x = edges(dtype, 0, top + 1, 2 - top, 2 - top - man, 4 - top - man)
    ties = around([1 + 2.0 ** -(man + 1), 1 + 3 * 2.0 ** -(man + 1), 2 - 2.0 ** -(man + 1)], dtype)
    assert_follows_definition(torch.cat([x, ties]), FloatingPoint(exp, man))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wl", [1, 2, 4, 9, 12, 25, 26, 54, 127, 128, 200, 1023, 1024, 3000])
def test_block_edges(wl, dtype):
    peaks = edges(dtype, 0).abs()[::9, None].double()
    steps = torch.exp2(peaks.log2().floor() + 2 - wl)
    ties = (steps * torch.tensor([0.5, -0.5, 1.5, -1.5])).to(dtype)
    others = (peaks * torch.tensor([1, -1, 0.3, -1e-4, 1e-30, math.inf, -math.inf, math.nan])).to(dtype)
    x = torch.cat([others, ties, ties.nextafter(ties.new_tensor(-math.inf))], 1)
    assert_follows_definition(x, BlockFloatingPoint(wl, 0))


def test_absurd_widths_cost_nothing():
    x, huge = torch.tensor([1e-45, -0.1, 3e38]), 10**30
    for number in FixedPoint(2 * huge, huge), FloatingPoint(huge, huge), BlockFloatingPoint(huge):
        assert_equal(quantize(x, number), x)


@pytest.mark.parametrize("dim", [-3, -2, -1, 0, 1, 2])
def test_blocks_follow_dim(dim):
    x = torch.randn(3, 4, 5) * torch.randn(3, 4, 5).mul(2).exp()
    assert_follows_definition(x, BlockFloatingPoint(5, dim))


def test_blocks_of_one_value_of_zeros_and_of_nothing_finite():
    assert precision.block_quantize(torch.tensor([100.0, 0.3]), 3, 0, "nearest").tolist() == [96, 0.25]
    x = torch.tensor([[0, 0], [math.inf, math.nan], [-math.inf, 0], [math.inf, 1]])
    assert_equal(precision.block_quantize(x, 4, 0), [[0, 0], [0, math.nan], [0, 0], [1.75, 1]])


@pytest.mark.parametrize("piece", [rounding.PIECE, 50, 7, 2])
@pytest.mark.parametrize("number", [*EACH, BlockFloatingPoint(6, 1), BlockFloatingPoint(6, 3)], ids=str)
def test_any_layout_in_pieces_of_any_size(number, piece, monkeypatch):
    monkeypatch.setattr(rounding, "PIECE", piece)
    base = torch.randn(2, 3, 4, 5) * torch.randn(2, 3, 4, 5).exp()
    for x in base, base.permute(3, 1, 0, 2), base[:1, :, ::2], base[:, :1].expand(2, 3, 4, 5), base.half():
        before = x.clone()
        assert_follows_definition(x, number)
        assert_equal(x, before)
        assert quantize(x, number).is_contiguous()


@pytest.mark.parametrize("number", EACH, ids=str)
@pytest.mark.parametrize("how", ["nearest", "stochastic"])
def test_empty_and_scalar_tensors(number, how):
    for shape in (0,), (0, 3), (3, 0):
        assert quantize(torch.empty(shape), number, how).shape == shape
    x = torch.tensor(1.5)
    found = quantize(x, number, how)
    assert_equal(found, x)
    assert found.data_ptr() != x.data_ptr()
    assert quantize(torch.tensor(1.51), number).item() == 1.5


@pytest.mark.parametrize("number", [*EACH, FloatingPoint(8, 7), FloatingPoint(9, 7)], ids=str)
def test_flushing_subnormals_harms_no_other_value(number):
    x = torch.tensor([[0, 0], [0.3, -1.7]])
    expected = exact(x, number)
    torch.set_flush_denormal(True)
    try:
        found = quantize(x, number)
    finally:
        torch.set_flush_denormal(False)
    assert_equal(found, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("number", [FixedPoint(6, 2), FloatingPoint(3, 2), BlockFloatingPoint(5)], ids=str)
def test_stochastic_rounding_is_unbiased(number, dtype):
    draws = 100_000
    x = torch.tensor([0.001, -0.001, 0.03, 0.3, -0.3, 0.875, -1.1, 2.49, -5.3, 6.1], dtype=dtype)
    below, above = exact(x, number, math.floor), exact(x, number, math.ceil)
    chance = ((x.double() - below) / (above - below)).nan_to_num()
    drawn = quantize(x.expand(draws, -1), number, "stochastic").double()
    assert ((drawn == below) | (drawn == above)).all()
    # Each count is binomial. An unbiased rounding leaves 4.5 standard deviations once in 150,000 counts.
    ups = (drawn > below).sum(0)
    assert ((ups - draws * chance).abs() <= 4.5 * (draws * chance * (1 - chance)).sqrt()).all()


def test_stochastic_rounding_leaves_large_integers_alone():
    x = torch.arange(2**23 - 5000, 2**23 + 5000).float()
    assert_equal(precision.fixed_point_quantize(x, 32, 0), x)


@pytest.mark.parametrize("number", EACH, ids=str)
def test_the_default_is_stochastic_and_follows_the_seed(number):
    x = torch.full((2, rounding.PIECE), 0.3)

    def draw(seed):
        torch.manual_seed(seed)
        return FUNCTIONS[type(number)](x, **vars(number))

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert not torch.equal(*draw(1))


def test_nearest_rounding_draws_no_random_numbers():
    state = torch.get_rng_state()
    for number in EACH:
        quantize(torch.ones(3), number)
    assert torch.equal(torch.get_rng_state(), state)


def test_numpy_integers_make_formats():
    assert_equal(quantize(torch.tensor([3e38]), FloatingPoint(np.int8(9), np.uint8(0))), [2.0**127])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: FixedPoint(0, 0), "FixedPoint: wl is 0. Give an integer of at least 1"),
        (lambda: FixedPoint(8, 2.5), "fl is 2.5"),
        (lambda: FixedPoint(True, 2), "wl is True"),
        (lambda: FloatingPoint(0, 2), "exp is 0"),
        (lambda: FloatingPoint(5, -1), "man is -1"),
        (lambda: BlockFloatingPoint("8"), "wl is '8'"),
        (lambda: BlockFloatingPoint(8, None), "dim is None"),
        (lambda: precision.fixed_point_quantize(torch.ones(2), 8, 4, "nearest"), "clamp is 'nearest'"),
        (lambda: precision.float_quantize(torch.ones(2), 5, 2, "neares"), "Did you mean 'nearest'"),
        (lambda: precision.float_quantize(torch.ones(2).int(), 5, 2), "torch.int32"),
        (lambda: precision.float_quantize(np.ones(2), 5, 2), "ndarray. Give a torch tensor"),
        (lambda: precision.float_quantize(torch.ones(2).to_sparse(), 5, 2), "sparse"),
        (lambda: precision.block_quantize(torch.ones(2, 3), 8, 2), r"shape \(2, 3\) has no dim 2"),
        (lambda: precision.block_quantize(torch.ones(2, 3), 8, -3), "has no dim -3"),
        (lambda: Quantizer(FixedPoint), "forward_number is .* not a number format"),
        (lambda: Quantizer(None, "nearest"), "backward_number is 'nearest'"),
        (lambda: Quantizer(backward_rounding="up"), "backward_rounding: unknown rounding 'up'"),
        (lambda: Quantizer(FixedPoint(8, 4))(torch.ones(2, dtype=torch.complex64)), "complex64"),
        (lambda: Quantizer(FixedPoint(8, 4))(np.ones(2)), "Give a torch tensor"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
