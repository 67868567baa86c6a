"""The operators that keep their state in variable tensors: UNIDIRECTIONAL_SEQUENCE_LSTM and SVDF."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bittrue.files import InputError, UnsupportedError
from bittrue.files.tflite.model import Tensor
from bittrue.files.values import Array, Shape
from bittrue.graph import bodies, ops
from bittrue.graph.graph import input_name
from bittrue.importer.tflite.layer_builder import LayerBuilder, value_of
from bittrue.targets.tflite_micro import int16_sigmoids
from bittrue.targets.tflite_micro.arithmetic import for_64_bit_sums

_GATE_INPUT = ops.Value((1,), scale=2.0**-12)  # what an LSTM's gates take
_GATE_OUTPUT = ops.Value((1,), scale=2.0**-15)  # and what they give
_GATE_INPUT_EXPONENT = -12
_CELL_EXPONENTS = range(-30, 3)  # outside these, the kernel's tanh overflows
_TANH = 4  # the number of that fused activation
_LSTM_OPERANDS = 24
_LSTM_EXTRAS = {"peepholes": (9, 10, 11), "a projection": (16, 17), "layer normalization": (20, 21, 22, 23)}
_MOST_TIME_STEPS = 2000  # each is a run of nodes
_BYTES_PER_TIME_STEP = 20_000  # as Python holds those nodes
_SVDF_BIAS_SCALE_TOLERANCE = 1e-5


def _require(tensor: Tensor, dtype: str, shape: Shape) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise InputError(f"'{tensor.name}' is {tensor.dtype} of shape {tensor.shape}, and must be {dtype} of {shape}.")


def _read_state(layer: LayerBuilder, variable: Tensor, shape: Shape) -> str:
    """tflite-micro starts an int8 variable at its zero point, and any other at 0, whatever data the file has for it."""
    if not variable.is_variable:
        raise InputError(f"its state '{variable.name}' is not marked as a variable.")
    declared = value_of(variable)
    initial = np.full(variable.shape, declared.zero_point if variable.dtype == "int8" else 0, variable.dtype)
    return layer.reshape(layer.read_state(variable, initial), shape)


def _constant(layer: LayerBuilder, values: Array) -> str:
    layer.reserve(values.nbytes)
    return layer.add(ops.Constant(np.ascontiguousarray(values)), input_name(0))


def _table(function: Callable[[Array], Array], dtype: str) -> ops.Table:
    """For every value of the type. Results wrap around into that same type."""
    limits = np.iinfo(dtype)
    return ops.Table(function(np.arange(limits.min, limits.max + 1)).astype(dtype), int(limits.min))


@functools.cache
def _logistic_table() -> ops.Table:
    return _table(lambda x: int16_sigmoids.logistic(int16_sigmoids.argument(x)), "int16")


@functools.cache
def _tanh_table(exponent: int) -> ops.Table:
    """For inputs in steps of 2**exponent."""
    shift = exponent - _GATE_INPUT_EXPONENT
    multiplier, right_shift = 3 << max(shift, 0), max(-shift, 0)
    return _table(lambda x: int16_sigmoids.tanh(int16_sigmoids.argument(x, multiplier, right_shift)), "int16")


def _cell_exponent(cell: ops.Value) -> int:
    """The kernel's tanh takes the cell's scale for the nearest power of two."""
    assert cell.scale is not None
    logarithm = math.log2(cell.scale)
    exponent = round(logarithm)
    is_near_a_tie = abs(logarithm - exponent) > 0.499  # where the board's own logarithm decides
    if exponent not in _CELL_EXPONENTS or is_near_a_tie:
        raise InputError(f"its cell state has the scale {cell.scale}, and needs a power of two from 2^-30 to 4.")
    return exponent


def _all_gates(layer: LayerBuilder, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> ops.Linear:
    """The four gates' fully connected layers as one, in the file's order: input, forget, cell and output."""
    if any(len(each.scales) != 1 or each.zero_points.any() for each in weights):
        raise InputError("each of its weights needs zero point 0 and one scale, since tflite-micro takes no more.")
    operand = value_of(x)
    scales = np.repeat(np.array([value_of(each).scale for each in weights]), weights[0].shape[0])
    multiplier = layer.target.arithmetic("FULLY_CONNECTED").for_weights(operand, scales, _GATE_INPUT)
    if x.dtype == "int16":
        multiplier = for_64_bit_sums(multiplier)
    return ops.Linear(
        weight=np.concatenate([each.values for each in weights]),
        bias=np.concatenate([each.values for each in biases]).astype(np.int64) if biases else None,
        weight_bits=8,
        rescale=ops.Rescale(multiplier, clamp=ops.INT16_RANGE),
        input_zero=operand.zero_point,
        weight_scales=scales,
    )


class _LstmCell:
    """One time step of an LSTM. Every tensor has the shape (batch, values)."""

    def __init__(self, layer: LayerBuilder, hidden: Tensor, cell: Tensor, weights: Sequence[Tensor]) -> None:
        self._layer = layer
        self._units = hidden.shape[1]
        self._recurrent = _all_gates(layer, hidden, weights)
        self._hidden = value_of(hidden)
        self._cell = value_of(cell)
        self._cell_tanh = _tanh_table(_cell_exponent(self._cell))
        self._cell_range = ops.INT16_RANGE
        clip = layer.options.get("cellClip", 0.0)
        if clip > 0:
            limit = int(min(clip / self._cell.scale, ops.INT16_RANGE[1]))
            self._cell_range = (-limit, limit)
        for_product = layer.target.arithmetic("MUL").for_product
        self._to_kept = ops.Rescale(for_product(_GATE_OUTPUT, self._cell, self._cell), clamp=ops.INT16_RANGE)
        self._to_added = ops.Rescale(for_product(_GATE_OUTPUT, _GATE_OUTPUT, self._cell), clamp=ops.INT16_RANGE)
        self._to_hidden = ops.Rescale(
            for_product(_GATE_OUTPUT, _GATE_OUTPUT, self._hidden),
            output_zero=self._hidden.zero_point,
            clamp=self._hidden.range,
        )

    def _gate(self, sums: str, number: int, function: ops.Table) -> str:
        own = self._layer.take(sums, 1, range(number * self._units, (number + 1) * self._units))
        return self._layer.add(function, own)

    def _product(self, first: str, second: str, rescale: ops.Rescale) -> str:
        return bodies.scaled_product(self._layer, (first, second), (0, 0), rescale)

    def step(self, from_input: str, hidden: str, cell: str) -> tuple[str, str]:
        """The next hidden state and cell state. `from_input` is the input's share of the four gates' sums."""
        layer = self._layer
        sums = layer.add(ops.Elementwise("add", clamp=ops.INT16_RANGE), from_input, layer.add(self._recurrent, hidden))
        input_gate = self._gate(sums, 0, _logistic_table())
        forget_gate = self._gate(sums, 1, _logistic_table())
        cell_gate = self._gate(sums, 2, _tanh_table(_GATE_INPUT_EXPONENT))
        output_gate = self._gate(sums, 3, _logistic_table())
        kept = self._product(forget_gate, cell, self._to_kept)
        added = self._product(input_gate, cell_gate, self._to_added)
        cell = layer.add(ops.Elementwise("add", clamp=self._cell_range), kept, added)
        hidden = self._product(layer.add(self._cell_tanh, cell), output_gate, self._to_hidden)
        return _in_type(layer, hidden, self._hidden), cell


def _in_type(layer: LayerBuilder, x: str, declared: ops.Value) -> str:
    """x, whose values that type holds."""
    return x if layer.value(x).dtype == declared.dtype else layer.add(ops.Clamp(*declared.range, declared.dtype), x)


def _require_plain_lstm(layer: LayerBuilder) -> None:
    if len(layer.operator.inputs) != _LSTM_OPERANDS or len(layer.operator.outputs) != 1:
        raise InputError(f"tflite-micro needs it to list {_LSTM_OPERANDS} operands and one result.")
    for extra, positions in _LSTM_EXTRAS.items():
        if any(layer.optional_operand(position) for position in positions):
            raise UnsupportedError(f"it has {extra}, which tflite-micro refuses. Train the LSTM without.")
    if layer.options.get("fusedActivationFunction") != _TANH:
        raise UnsupportedError("its activation is not tanh, and tflite-micro stops on any other.")


def lstm(layer: LayerBuilder) -> str:
    """Unrolled over its time steps. The input's share of the gates is computed for all of them at once."""
    _require_plain_lstm(layer)
    x, *weights = layer.operands(9)
    biases = layer.operands(4, first=12)
    hidden, cell = layer.operands(2, first=18)
    if len(x.shape) != 3 or len(hidden.shape) != 2 or hidden is cell:
        raise InputError("it needs an input of three axes, and two separate states of two axes.")
    time_axis = 0 if layer.options.get("timeMajor") else 1
    steps, batch, units = x.shape[time_axis], x.shape[1 - time_axis], hidden.shape[1]
    _require(hidden, x.dtype, (batch, units))
    _require(cell, "int16", (batch, units))
    _require(layer.result, x.dtype, (*x.shape[:2], units))
    for number, each in enumerate(weights):
        _require(each, "int8", (units, x.shape[2] if number < len(biases) else units))
    for each in biases:
        _require(each, "int32" if x.dtype == "int8" else "int64", (units,))
    if steps > _MOST_TIME_STEPS:
        raise UnsupportedError(f"it has {steps:,} time steps, past the limit of {_MOST_TIME_STEPS:,}.")
    layer.reserve(_BYTES_PER_TIME_STEP * steps)

    from_input = layer.add(_all_gates(layer, x, weights[:4], biases), layer.read(x))
    unit = _LstmCell(layer, hidden, cell, weights[4:])
    hidden_state = _read_state(layer, hidden, hidden.shape)
    cell_state = _read_state(layer, cell, cell.shape)
    results = []
    for step in range(steps):
        now = layer.reshape(layer.take(from_input, time_axis, range(step, step + 1)), (batch, 4 * units))
        hidden_state, cell_state = unit.step(now, hidden_state, cell_state)
        results.append(hidden_state)
    layer.write_state(hidden, hidden_state)
    layer.write_state(cell, _in_type(layer, cell_state, value_of(cell)))
    # Joining along the first axis puts time first, and joining along the second puts it after the batch.
    joined = layer.add(ops.Concat(time_axis), *results) if steps > 1 else hidden_state
    return layer.reshape(joined, layer.result.shape)


def _newest_activations(layer: LayerBuilder, x: Tensor, weights: Tensor, order: Array, state: ops.Value) -> str:
    """Of the filters in this order. The kernel clamps them and then adds the state's zero point, which can wrap."""
    operand = value_of(x)
    multiplier = replace(layer.arithmetic, precision=np.float32).for_product(operand, value_of(weights), state)
    features = ops.Linear(
        weight=weights.values[order],
        bias=None,
        weight_bits=8,
        rescale=ops.Rescale(multiplier, clamp=state.range),
        input_zero=operand.zero_point,
        weight_scales=np.array(weights.scales[:1]),
    )
    clamped = _in_type(layer, layer.add(features, layer.read(x)), state)
    if not state.zero_point:
        return clamped
    layer.reserve(2 * (state.high - state.low))
    return layer.add(_table(lambda steps: steps + state.zero_point, state.dtype), clamped)


def svdf(layer: LayerBuilder) -> str:
    """Each filter remembers its last activations, and weights them by their age. The fused activation is ignored."""
    x, feature_weights, time_weights, bias, variable = layer.operands(5)
    rank = layer.options.get("rank", 0)
    if len(layer.operator.inputs) != 5 or len(x.shape) != 2 or len(time_weights.shape) != 2:
        raise InputError("it needs five operands, of which the input and the weights have two axes.")
    (batch, inputs), (filters, memory) = x.shape, time_weights.shape
    if rank < 1 or filters % rank:
        raise InputError(f"its rank of {rank} does not divide its {filters} filters.")
    units = filters // rank
    _require(x, "int8", x.shape)
    _require(feature_weights, "int8", (filters, inputs))
    _require(variable, time_weights.dtype, (batch, filters * memory))
    _require(bias, "int32", (units,))
    _require(layer.result, "int8", (batch, units))
    state, by_age, result = value_of(variable), value_of(time_weights), value_of(layer.result)
    if len(feature_weights.scales) > 1 or len(time_weights.scales) > 1:
        raise InputError("each of its weights needs one scale, since tflite-micro takes no more.")
    sum_scale = float(np.float32(state.scale) * np.float32(by_age.scale))
    if not abs((bias.scale or 0.0) - sum_scale) < _SVDF_BIAS_SCALE_TOLERANCE:
        raise InputError(f"its bias has the scale {bias.scale}, and tflite-micro needs {sum_scale}.")

    # The file orders the state by unit, rank and age. The reverse order is faster to shift and to sum, and it starts
    # from the same values, since those are all equal.
    order = np.arange(filters).reshape(units, rank).T.ravel()
    remembered = _read_state(layer, variable, (batch, memory, filters))
    newest = layer.reshape(_newest_activations(layer, x, feature_weights, order, state), (batch, 1, filters))
    activations = newest
    if memory > 1:
        activations = layer.add(ops.Concat(1), layer.take(remembered, 1, range(1, memory)), newest)
    layer.write_state(variable, activations)

    by_unit = layer.reshape(activations, (batch, memory * rank, units))
    factors = _constant(layer, time_weights.values[order].T.reshape(1, memory * rank, units))
    products = layer.add(ops.Elementwise("mul", (state.zero_point, 0), broadcasts=True), by_unit, factors)
    terms = layer.add(ops.Concat(1), products, _constant(layer, np.tile(bias.values, (batch, 1, 1))))
    multiplier = replace(layer.arithmetic, precision=np.float32).for_product(state, by_age, result)
    output = ops.Rescale(multiplier, output_zero=result.zero_point, clamp=result.range)
    return layer.add(output, layer.add(ops.Reduce((1,), 0), terms))
