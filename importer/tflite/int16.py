"""The operators without weights whose kernels for int16 need another body than those for int8."""

from collections.abc import Callable

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import LOWEST
from bittrue.graph import ops
from bittrue.importer.tflite import reductions
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.targets.tflite_micro import int16_tables, tables
from bittrue.targets.tflite_micro.arithmetic import Arithmetic, quantize_limit
from bittrue.targets.tflite_micro.target import MeanKernel

_MOST_CLASSES = 2**16  # for which a sum of exponentials fits int32
_SOFTMAX_SCALE_TOLERANCE = 1e-3  # the kernel's own


def symmetric(reader: Callable[[LayerBuilder], str]) -> Callable[[LayerBuilder], str]:
    """The reader for a kernel that refuses an int16 tensor whose zero point is not 0."""

    def read(layer: LayerBuilder) -> str:
        for tensor in (*layer.operator.inputs, layer.result):
            if tensor is not None and tensor.dtype == "int16" and tensor.zero_point:
                raise InputError(
                    f"'{tensor.name}' has the zero point {tensor.zero_point}, and tflite-micro needs 0 there. "
                    "Quantize int16 tensors symmetrically."
                )
        return reader(layer)

    return read


def requantize(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    operand, result = value_of(x), value_of(layer.result)
    multiplier = layer.arithmetic.for_ratio(operand, result)
    rescale = ops.Rescale(multiplier, operand.zero_point, output_zero=result.zero_point, clamp=result.range)
    return layer.add(rescale, layer.read(x))


def dequantize(layer: LayerBuilder) -> str:
    """The kernel's product in float64 is exact, so its one rounding to float32 is that of a product in float32."""
    (x,) = layer.operands(1)
    operand = value_of(x)
    return layer.add(ops.Dequantize(np.array([operand.scale], np.float32), operand.zero_point), layer.read(x))


def relu(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    result = value_of(layer.result)
    multiplier = layer.arithmetic.for_ratio(value_of(x), result)
    return layer.add(ops.Rescale(multiplier, clamp=(0, result.high)), layer.read(x))


def relu6(layer: LayerBuilder) -> str:
    """The kernel ignores the output's scale."""
    (x,) = layer.operands(1)
    operand = value_of(x)
    return layer.add(ops.Clamp(operand.zero_point, quantize_limit(6, operand), "int16"), layer.read(x))


def leaky_relu(layer: LayerBuilder) -> str:
    """The parts above and below zero are rescaled apart. One of the two is zero."""
    (x,) = layer.operands(1)
    operand, result = value_of(x), value_of(layer.result)
    arithmetic = layer.arithmetic
    slope = layer.options.get("alpha", 0.0)
    factor = arithmetic.scale(operand) * arithmetic.precision(slope) / arithmetic.scale(result)
    zero = operand.zero_point
    source = layer.read(x)
    positive_part = layer.add(ops.Clamp(zero, operand.high), source)
    negative_part = layer.add(ops.Clamp(operand.low, zero), source)
    to_result = ops.Rescale(arithmetic.for_ratio(operand, result), zero, output_zero=result.zero_point)
    above = layer.add(to_result, positive_part)
    below = layer.add(ops.Rescale(arithmetic.multiplier(abs(factor)), zero), negative_part)
    return layer.add(ops.Elementwise("sub" if slope < 0 else "add", clamp=result.range), above, below)


def sigmoid(tabulate: Callable[[float], ops.Table], layer: LayerBuilder) -> str:
    """LOGISTIC or TANH."""
    (x,) = layer.operands(1)
    input_scale, output_scale = value_of(x).scale, value_of(layer.result).scale
    assert input_scale is not None and output_scale is not None
    if int16_tables.nearest_exponent(output_scale) != -15:
        raise InputError("its output must have the scale 1/32768.")
    return layer.add(tabulate(input_scale), layer.read(x))


def mean(layer: LayerBuilder) -> str:
    if layer.target.mean_kernel != MeanKernel.ONE_MULTIPLIER:
        raise InputError(f"bittrue has this operator for int16 only in newer builds than {layer.target.name}.")
    return reductions.mean(layer)


def _require_softmax_result(layer: LayerBuilder, steps: int, zero_point: int) -> None:
    result = value_of(layer.result)
    assert result.scale is not None
    if abs(result.scale * steps - 1) > _SOFTMAX_SCALE_TOLERANCE or result.zero_point != zero_point:
        raise InputError(f"its output must have the scale 1/{steps} and the zero point {zero_point}.")


def softmax_of_int8(layer: LayerBuilder) -> str:
    (x,) = layer.operands(1)
    _require_softmax_result(layer, 2**16, ops.INT16_RANGE[0])
    reductions.require_few_classes(x)
    return layer.add(tables.softmax_in_bits(16, value_of(x), layer.options.get("beta", 0.0)), layer.read(x))


def _normalizing_gain(layer: LayerBuilder, total: str) -> str:
    """The power of two that brings the top bit of a positive int32 to bit 30."""
    powers = 2 ** np.arange(31)
    thresholds = np.pad(powers[1:], (0, 255 - 30), constant_values=2**31)
    top_bit = layer.add(ops.Thresholds(thresholds), total)
    return layer.add(ops.Table(np.pad(powers[::-1], (0, 256 - 31), "edge").astype(np.int32), LOWEST), top_bit)


def softmax(layer: LayerBuilder) -> str:
    """Each exponential is multiplied by the reciprocal of their total, which is first normalized to 1..2."""
    (x,) = layer.operands(1)
    _require_softmax_result(layer, 2**15, 0)
    classes = x.shape[-1]
    beta = layer.options.get("beta", 0.0)
    if classes > _MOST_CLASSES:
        raise InputError(f"it has {classes:,} classes, and the kernel's sum can overflow past {_MOST_CLASSES:,}.")
    if not beta > 0:
        raise InputError(f"its beta is {beta:g}, and must be positive.")
    factor = np.float64(value_of(x).scale) * np.float64(beta) / (10 / 65535)
    multiplier = Arithmetic(rounding=layer.target.arithmetic("QUANTIZE").rounding).multiplier(factor)

    rows = layer.read(x, (int(np.prod(x.shape[:-1])), classes))
    largest = layer.add(ops.Pool("max", window=(classes,), stride=(1,), dilation=(1,)), rows)
    differences = layer.add(ops.Elementwise("sub", broadcasts=True), rows, largest)
    exponentials = layer.add(int16_tables.softmax_exponentials(multiplier), differences)
    total = layer.add(ops.Reduce((1,)), exponentials)

    gain = _normalizing_gain(layer, total)
    normalized = layer.add(ops.Elementwise("mul"), total, gain)
    in_q16 = layer.add(ops.Rescale(ops.Multiplier.power_of_two(-14), clamp=(2**16, 2**17 - 1)), normalized)
    reciprocal = layer.add(int16_tables.softmax_reciprocals(), in_q16)
    shares = layer.add(ops.Elementwise("mul", broadcasts=True), reciprocal, gain, exponentials)
    result = layer.add(ops.Rescale(ops.Multiplier.power_of_two(-30), clamp=(0, ops.INT16_RANGE[1])), shares)
    return layer.reshape(result, x.shape)
