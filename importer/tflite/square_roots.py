"""RSQRT and L2_NORMALIZATION, which share tflite-micro's fixed-point reciprocal of a square root."""

from collections.abc import Callable

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import fixed_point, ops
from bittrue.graph.bodies import Body
from bittrue.graph.ops.value import INT8_RANGE, INT32_RANGE
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.importer.tflite.tabulating import Evaluation
from bittrue.targets.tflite_micro.arithmetic import Arithmetic

_PRODUCT = ops.Elementwise("mul", broadcasts=True)
_ONE = 2**28  # in Q3
_SQUARE_ROOT_OF_HALF = round(0.5**0.5 * 2**31)
_NEWTON_STEPS = 5
_MOST_PAIRS = 14  # of bits, by which the operand 1 is shifted
_UNSHIFTED_PAIRS = 11  # for an operand that is shifted by so many, the root needs no shift of its own
_RSQRT_FRACTION_BITS = 20
_L2_FRACTION_BITS = 7
_MOST_SQUARES = INT32_RANGE[1] // 255**2


def _shifted(body: Body, x: str, exponent: int, clamp: ops.Range = INT32_RANGE) -> str:
    """`x * 2**exponent`, with halves rounded up."""
    return body.add(ops.Rescale(ops.Multiplier.power_of_two(exponent), clamp=clamp), x)


def _high_product(body: Body, a: str, b: str) -> str:
    return _shifted(body, body.add(_PRODUCT, a, b), -31)


class _InverseRoot:
    """`1 / sqrt(x)` is `fraction / 2**31 * 2**(pairs - 11)`, for an x from 1 to the largest int32.

    The kernel shifts x left by so many *pairs* of bits that it lies between 2**27 and 2**29, and uses Newton's method.
    """

    def __init__(self, body: Body, x: str) -> None:
        self._body = body
        thresholds = np.full(HIGHEST - LOWEST, 2**31)
        thresholds[: _MOST_PAIRS + 1] = 2 * 4 ** np.arange(_MOST_PAIRS + 1)
        reached = body.add(ops.Thresholds(thresholds), x)
        self._magnitude = body.add(ops.Clamp(LOWEST, LOWEST + _MOST_PAIRS + 1), reached)

        eightfold = body.add(_PRODUCT, x, self.power_of_two(lambda pairs: 2 * pairs + 2))
        floor_of_eighth = ops.Rescale(ops.Multiplier.power_of_two(-3), input_zero=4, clamp=(0, _ONE))
        half_operand = _shifted(body, body.add(floor_of_eighth, eightfold), -1)
        estimate = body.add(ops.Clamp(_ONE, _ONE), half_operand)
        for _ in range(_NEWTON_STEPS):
            estimate = self._improved(estimate, half_operand)
        to_fraction = ops.Multiplier((_SQUARE_ROOT_OF_HALF,), (0,), ops.Rounding.TWICE)
        self.fraction = body.add(ops.Rescale(to_fraction, clamp=(0, 2 * _ONE)), estimate)

    def _improved(self, estimate: str, half_operand: str) -> str:
        """`1.5 * estimate - half_operand * estimate**3`, in Q3."""
        body = self._body
        cube = _shifted(body, _high_product(body, _high_product(body, estimate, estimate), estimate), 6)
        three_halves = ops.Multiplier((3 * _ONE // 2,), (0,), ops.Rounding.TWICE)
        first_term = body.add(ops.Rescale(three_halves), estimate)
        difference = body.add(ops.Elementwise("sub"), first_term, _high_product(body, half_operand, cube))
        return _shifted(body, difference, 3)

    def power_of_two(self, exponent: Callable[[Array], Array]) -> str:
        """2 to a power that depends on the number of pairs."""
        pairs = _MOST_PAIRS - np.arange(_MOST_PAIRS + 2)
        return self._body.add(ops.Table((2 ** exponent(pairs)).astype(np.int32), LOWEST), self._magnitude)


def rsqrt(steps: Array, x: ops.Value, y: ops.Value, arithmetic: Arithmetic) -> Array:
    """A kernel for `tables.tabulate`. tflite-micro stops at a negative input, which gets the result for zero here."""
    body = Evaluation(np.maximum(steps, 1))
    root = _InverseRoot(body, *body.operands)
    gain = root.power_of_two(lambda pairs: pairs - _UNSHIFTED_PAIRS + _RSQRT_FRACTION_BITS)
    roots = body.tensors[_high_product(body, root.fraction, gain)]
    roots = np.where(steps == 1, 2**_RSQRT_FRACTION_BITS, roots)

    to_result = arithmetic.multiplier(1 / np.float64(np.sqrt(np.float32(x.scale)) * np.float32(y.scale)))
    shift = to_result.shifts[0] - _RSQRT_FRACTION_BITS
    if not -31 <= shift <= 10:
        raise InputError("its scales are too large or too small for the kernel's fixed point.")
    results = fixed_point.multiply(roots, ops.Multiplier(to_result.fractions, (shift,), to_result.rounding))
    return np.where(steps > 0, results + y.zero_point, HIGHEST)


def l2_normalization(layer: LayerBuilder) -> str:
    """Along the last axis. The result has steps of 1/128 from zero, whatever the file says."""
    (x,) = layer.operands(1)
    if not 1 <= len(x.shape) <= 4 or layer.options.get("fusedActivationFunction"):
        raise InputError("tflite-micro takes it only with one to four axes, and without an activation.")
    if x.shape[-1] > _MOST_SQUARES:
        raise InputError(f"it sums {x.shape[-1]:,} squares, and the kernel can overflow past {_MOST_SQUARES:,}.")
    centred = layer.add(ops.Rescale(input_zero=value_of(x).zero_point), layer.read(x))
    total = layer.add(ops.Reduce((len(x.shape) - 1,)), layer.add(_PRODUCT, centred, centred))
    root = _InverseRoot(layer, layer.add(ops.Clamp(1, INT32_RANGE[1]), total))

    # Each row has a shift of its own. One to the left comes before the product, and one to the right after it.
    # Those to the right are made equal, by first shifting the others left.
    neutral_pairs = _UNSHIFTED_PAIRS - _L2_FRACTION_BITS
    longest_right_shift = neutral_pairs + 1
    before = root.power_of_two(lambda pairs: np.maximum(pairs - neutral_pairs, 0))
    after = root.power_of_two(lambda pairs: longest_right_shift + np.minimum(pairs - neutral_pairs, 0))
    scaled = _high_product(layer, centred, layer.add(_PRODUCT, root.fraction, before))
    rounding_shift = ops.Multiplier((2**30,), (-longest_right_shift,), ops.Rounding.TWICE)
    return layer.add(ops.Rescale(rounding_shift, left_shift=1, clamp=INT8_RANGE), layer.add(_PRODUCT, scaled, after))
