"""Layers that round differently in some form that the runtime gives them. Each is tried on all its possible values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.importer.onnx.quantized import quantizing, rules
from bittrue.importer.onnx.quantized.call import Call, Operand
from bittrue.importer.onnx.quantized.tensors import Reals, Tensor
from bittrue.simulator.builds.onnx_runtime.placed_layer import Departure, PlacedLayer
from bittrue.targets.onnx_runtime import arithmetic, other_forms
from bittrue.targets.onnx_runtime.arithmetic import Quantization

_BY_ONE_STEP = "which moves some results by one step"
_SIGNED = Departure(f"its kernel rounds int8 and uint8 differently, {_BY_ONE_STEP}")
_LAYOUT = Departure(f"the layout that the runtime picks decides the order of its broadcast operands, {_BY_ONE_STEP}")


class _Cases(NamedTuple):
    """Every pair of int8 that an Add or a Mul can get, and its quantizations, as `other_forms` takes them."""

    a: Array
    b: Array
    first: Quantization
    second: Quantization
    result: Quantization

    def exchanged(self) -> "_Cases":
        return _Cases(self.b, self.a, self.second, self.first, self.result)


def _plain_operands(call: Call) -> tuple[Operand | None, Operand | None]:
    if call.kind.startswith("QLinear"):
        steps = (replace(call, operands=call.operands[start : start + 3], attributes={}) for start in (0, 3))
        call = replace(call, operands=tuple(map(quantizing.dequantize_linear, steps)))
    return call.plain(0), call.plain(1)


def _possible_values(operand: Operand) -> Array:
    expression = operand.expression
    while isinstance(expression.op, ops.Reshape):
        expression = expression.operands[0]
    if isinstance(expression.op, ops.Constant):
        return np.unique(expression.op.values).astype(np.int64)
    return np.arange(expression.value.low, expression.value.high + 1)


def _cases(first: Operand, second: Operand, result: Quantization) -> _Cases:
    a, b = np.meshgrid(_possible_values(first), _possible_values(second))
    return _Cases(a, b, first.quantization, second.quantization, result)


def _broadcast_flags(operand: Operand, shape: Shape) -> list[bool]:
    """For each axis on which the result has several values, whether the operand has only one."""
    sizes = (1,) * (len(shape) - len(operand.shape)) + operand.shape
    return [own == 1 for own, size in zip(sizes, shape) if size > 1]


def _body_has(placed: PlacedLayer, *kernels: ops.Op) -> bool:
    """The importer takes an operator as a kernel only where it can be one. Otherwise its table is of the float form."""
    return any(isinstance(node.op, ops.FloatSum | ops.Rescale) and node.op in kernels for node in placed.layer.body)


def _of_add(placed: PlacedLayer, kernel: onnx.NodeProto | None, first: Operand, second: Operand) -> Iterator[Departure]:
    assert placed.result is not None
    cases = _cases(first, second, placed.result)
    is_broadcast = _broadcast_flags(first, np.broadcast_shapes(first.shape, second.shape))
    if is_broadcast and is_broadcast[-1]:  # the kernel then exchanges its operands
        cases = cases.exchanged()
    in_float = other_forms.in_float(np.add, *cases)
    is_kernel = _body_has(placed, arithmetic.add(cases.first, cases.second, cases.result))
    exact = other_forms.add_on_x86(*cases, signed=False) if is_kernel else in_float

    if kernel is None:
        if not np.array_equal(in_float, exact):
            yield Departure(f"the runtime leaves its Add in float, {_BY_ONE_STEP}")
    elif placed.family == "arm64":
        on_arm = other_forms.add_on_arm(*cases)
        if on_arm is None or not np.array_equal(on_arm, exact):
            yield Departure(f"its Add is in fixed point there, {_BY_ONE_STEP}")
    else:
        signed = placed.is_signed(kernel)
        layout_matters = any(is_broadcast) and not all(is_broadcast)
        if not np.array_equal(other_forms.add_on_x86(*cases, signed=signed), exact):
            yield _SIGNED if is_kernel else Departure(f"the runtime fuses its Add, {_BY_ONE_STEP}")
        elif layout_matters and not np.array_equal(other_forms.add_on_x86(*cases.exchanged(), signed=signed), exact):
            yield _LAYOUT


def _of_mul(placed: PlacedLayer, kernel: onnx.NodeProto | None, first: Operand, second: Operand) -> Iterator[Departure]:
    assert placed.result is not None
    cases = _cases(first, second, placed.result)
    in_float = other_forms.in_float(np.multiply, *cases)
    is_kernel = _body_has(placed, arithmetic.after_product(cases.first, cases.second, cases.result))
    exact = other_forms.multiply(*cases, signed=False, on_arm=False) if is_kernel else in_float

    if kernel is None:
        if not np.array_equal(in_float, exact):
            yield Departure(f"the runtime leaves its Mul in float, {_BY_ONE_STEP}")
        return
    on_arm = placed.family == "arm64"
    if not np.array_equal(other_forms.multiply(*cases, signed=placed.is_signed(kernel), on_arm=on_arm), exact):
        if on_arm:
            yield Departure(f"its Mul rounds once less there, {_BY_ONE_STEP}")
        else:
            yield _SIGNED if is_kernel else Departure(f"the runtime fuses its Mul, {_BY_ONE_STEP}")


def elementwise(placed: PlacedLayer) -> Iterator[Departure]:
    for index, node in placed.nodes("Add", "Mul"):
        first, second = _plain_operands(placed.call(node))
        if first is not None and second is not None and placed.result is not None:
            rule = _of_add if node.op_type.endswith("Add") else _of_mul
            yield from rule(placed, placed.kernel(index), first, second)


def signed_averages(placed: PlacedLayer) -> Iterator[Departure]:
    kernels = (placed.kernel(index) for index, _ in placed.nodes("AveragePool"))
    if not any(kernel is not None and placed.is_signed(kernel) for kernel in kernels):
        return
    for node in placed.layer.body:
        if isinstance(node.op, ops.FloatAverage):
            counts = node.op.counts(placed.read.model.graph.operand(node))
            if other_forms.average_can_tie(node.op, counts):
                yield _SIGNED


def _fused_hard_sigmoid(call: Call) -> Reals:
    x = call.operands[0]
    assert isinstance(x, Reals) and x.look_up is not None
    reals = x.look_up.values
    if call.kind == "HardSwish":
        values = reals * other_forms.hard_sigmoid_on_arm(reals, 1 / 6, 0.5)
    else:
        alpha = call.attributes.get("alpha", 0.2)
        beta = call.attributes.get("beta", 0.5)
        values = other_forms.hard_sigmoid_on_arm(reals, alpha, beta)
    return Reals(x.shape, look_up=replace(x.look_up, values=values))


def _tables_on_arm(placed: PlacedLayer) -> Iterator[tuple[Tensor, Tensor]]:
    """What the layer quantizes, as the importer has it and with each hard sigmoid fused.

    The functions that follow a hard sigmoid are read again. Whatever follows those only moves their values.
    """
    changed: dict[str, Tensor] = {}
    for _, node in placed.nodes():
        call = placed.call(node)
        operands = tuple(changed.get(name, operand) for name, operand in zip(node.input, call.operands))
        result = placed.read.tensors[node.output[0]]
        is_function = isinstance(result, Reals) and result.look_up is not None
        if node.op_type in ("HardSigmoid", "HardSwish"):
            changed[node.output[0]] = _fused_hard_sigmoid(replace(call, operands=operands))
        elif is_function and changed.keys() & set(node.input):
            batch = replace(call.batch, size=placed.read.batch_size)
            changed.update(zip(node.output, rules.apply_rule(replace(call, operands=operands, batch=batch))))
        else:
            yield from ((placed.read.tensors[name], changed[name]) for name in node.input if name in changed)


def _quantize_alike(first: Tensor, second: Tensor, result: Quantization) -> bool:
    if not (isinstance(first, Reals) and isinstance(second, Reals) and first.look_up and second.look_up):
        return False
    first_table = quantizing.to_bytes(first.look_up.values, result)
    return np.array_equal(first_table, quantizing.to_bytes(second.look_up.values, result))


def hard_sigmoids(placed: PlacedLayer) -> Iterator[Departure]:
    if placed.family != "arm64" or placed.result is None or not any(placed.nodes("HardSigmoid", "HardSwish")):
        return
    if not all(_quantize_alike(exact, fused, placed.result) for exact, fused in _tables_on_arm(placed)):
        yield Departure(f"its hard sigmoid rounds once less there, {_BY_ONE_STEP}")
