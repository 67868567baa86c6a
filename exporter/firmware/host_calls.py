"""The float model's last calls in C. Like `HostCall`, each computes in double and rounds to float once."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bittrue.exporter.firmware.assignments import assignments
from bittrue.exporter.firmware.c_text import fill, indented
from bittrue.exporter.firmware.loops import for_each_row
from bittrue.exporter.firmware.selection import Selection
from bittrue.files import UnsupportedError
from bittrue.files.values import Shape
from bittrue.graph.encoding import HostCall, Move, Reshape
from bittrue.graph.encoding.host_calls import slices_of

Step = HostCall | Move

_SOFTPLUS = "log1p(exp(v))"
_HARDSIGMOID = "(v + 3 < 0 ? 0 : v + 3 > 6 ? 6 : v + 3) / 6"
# The calls that treat each value alone, as expressions of the value `v` and the call's options.
_EXPRESSIONS = {
    "sigmoid": "1 / (1 + exp(-v))",
    "logsigmoid": "(v < 0 ? v : 0) - log1p(exp(-fabs(v)))",
    "tanh": "tanh(v)",
    "hardsigmoid": _HARDSIGMOID,
    "hardswish": f"v * ({_HARDSIGMOID})",
    "silu": "v * (1 / (1 + exp(-v)))",
    "gelu": "0.5 * v * (1 + erf(v / sqrt(2)))",
    "gelu tanh": f"0.5 * v * (1 + tanh({math.sqrt(2 / math.pi)!r} * (v + 0.044715 * v * v * v)))",
    "elu": "v > 0 ? v : ${alpha} * expm1(v)",
    "selu": "1.0507009873554805 * (v > 0 ? v : 1.6732632423543772 * expm1(v))",
    "celu": "v > 0 ? v : ${alpha} * expm1(v / ${alpha})",
    "mish": f"v * tanh(v > 20 ? v : {_SOFTPLUS})",
    "leaky_relu": "v > 0 ? v : v * ${negative_slope}",
    "softplus": "v * ${beta} > ${threshold} ? v : log1p(exp(v * ${beta})) / ${beta}",
    "softsign": "v / (1 + fabs(v))",
    "exp": "exp(v)",
    "log": "log(v)",
    "add": "v + ${other} * ${alpha}",
    "sub": "v - ${other} * ${alpha}",
    "rsub": "${other} - v * ${alpha}",
    "mul": "v * ${other}",
    "div": "v / ${other}",
    "div trunc": "trunc((float)(v / ${other}))",
    "div floor": "floor(v / ${other})",
    "neg": "-v",
    "clamp": "${at_least} > ${max} ? ${max} : ${at_least}",
}

_LARGEST = """\
double largest = line[0];
for (int k = 1; k < ${length}; k++)
    if (line[${k}] > largest) largest = line[${k}];
double sum = 0;
for (int k = 0; k < ${length}; k++)
    sum += exp(line[${k}] - largest);
"""
# The calls that work along an axis, as statements on one `line` of values. Its k-th value is `line[${k}]`.
_ALONG_AN_AXIS = {
    "softmax": _LARGEST
    + """\
for (int k = 0; k < ${length}; k++)
    line[${k}] = (float)(exp(line[${k}] - largest) / sum);""",
    "log_softmax": _LARGEST
    + """\
for (int k = 0; k < ${length}; k++)
    line[${k}] = (float)(line[${k}] - largest - log(sum));""",
    "normalize": """\
double sum = 0;
for (int k = 0; k < ${length}; k++) {
    double v = line[${k}];
    sum += ${power};
}
double norm = ${root};
for (int k = 0; k < ${length}; k++)
    line[${k}] = (float)(line[${k}] / (norm > ${eps} ? norm : ${eps}));""",
    "argmax": """\
int best = 0;
for (int k = 1; k < ${length}; k++)
    if (line[${k}] > line[${best}]) best = k;
${target}[${result}] = (float)best;""",
}
# These need only operations that IEEE 754 defines to the bit. A product of two floats is exact in double, so it does
# not matter whether the compiler fuses it with a sum.
_EXACT = {
    *("hardsigmoid", "hardswish", "leaky_relu", "softsign", "argmax"),
    *("add", "sub", "rsub", "mul", "div", "div trunc", "neg", "clamp"),
}


def _variant(call: HostCall) -> str:
    """The call's name, with any option that selects another formula."""
    choice = call.options.get("approximate") or call.options.get("rounding_mode")
    return call.name if choice in (None, "none") else f"{call.name} {choice}"


def _is_exact(call: HostCall) -> bool:
    is_euclidean_norm = call.name == "normalize" and call.options["p"] == 2  # a square root is defined to the bit too
    return is_euclidean_norm or _variant(call) in _EXACT


def inexact_calls(steps: Sequence[Step]) -> list[str]:
    """The names of the calls whose last bit depends on the C library."""
    return [step.name for step in steps if isinstance(step, HostCall) and not _is_exact(step)]


def _double_literal(number: float) -> str:
    with np.errstate(over="ignore"):
        value = float(np.float32(number)) if isinstance(number, float) else float(number)
    text = "HUGE_VAL" if math.isinf(value) else repr(abs(value))
    return f"(-{text})" if math.copysign(1, value) < 0 else text


def _numbers(call: HostCall) -> dict[str, str]:
    """The call's numeric options, and the parts of its formula that depend on them."""
    numbers = {name: _double_literal(value) for name, value in call.options.items() if isinstance(value, int | float)}
    if call.name == "clamp":
        numbers.setdefault("max", "HUGE_VAL")
        numbers["at_least"] = f"(v < {numbers['min']} ? {numbers['min']} : v)" if "min" in numbers else "v"
    if call.name == "normalize":
        is_euclidean = call.options["p"] == 2
        numbers["power"] = "v * v" if is_euclidean else f"pow(fabs(v), {numbers['p']})"
        numbers["root"] = "sqrt(sum)" if is_euclidean else f"pow(sum, 1 / {numbers['p']})"
    return numbers


def _for_each_line(call: HostCall, shape: Shape, operand: str, target: str) -> str:
    axis = call.options["axis"]
    assert isinstance(axis, int)
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    stride = "" if inner == 1 else f"{inner} * "
    body = fill(
        _ALONG_AN_AXIS[call.name],
        length=length,
        k=f"{stride}k",
        best=f"{stride}best",
        target=target,
        result="i",
        **_numbers(call),
    )
    start = f"i * {length}" if inner == 1 else f"i / {inner} * {length * inner} + i % {inner}"
    lines = f"float *line = {operand} + {start};\n{body}"
    return f"for (int i = 0; i < {outer * inner}; i++) {{\n{indented(lines)}\n}}"


def _on_a_part(call: HostCall, shape: Shape, operand: str) -> str:
    """The part is copied out, put through the call, and copied back."""
    positions = np.arange(math.prod(shape)).reshape(shape)[slices_of(call.part)]
    columns = [np.arange(positions.size), positions.ravel()]
    statements = [
        f"static float $net_part[{positions.size}];",
        for_each_row(columns, f"$net_part[{{0}}] = {operand}[{{1}}];".format),
        _statements(replace(call, part=()), positions.shape, "$net_part", "$net_part"),
        for_each_row(columns, f"{operand}[{{1}}] = $net_part[{{0}}];".format),
    ]
    block = "\n".join(statements)
    return f"{{\n{indented(block)}\n}}"


def _statements(step: Step, shape: Shape, operand: str, target: str) -> str:
    if not isinstance(step, HostCall):
        selection = Selection.whole(shape).moved([step])
        return assignments(selection, target, lambda _, position: f"{operand}[{position}]")
    if step.part:
        return _on_a_part(step, shape, operand)
    if step.name in _ALONG_AN_AXIS:
        return _for_each_line(step, shape, operand, target)
    if _variant(step) not in _EXPRESSIONS:
        raise UnsupportedError(f"the host's call {step} has no form in C. Convert the model without that call.")
    expression = fill(_EXPRESSIONS[_variant(step)], **_numbers(step))
    lines = f"double v = {operand}[i];\n{operand}[i] = (float)({expression});"
    return f"for (int i = 0; i < {math.prod(shape)}; i++) {{\n{indented(lines)}\n}}"


def _works_in_place(step: Step) -> bool:
    return isinstance(step, Reshape) or (isinstance(step, HostCall) and step.name != "argmax")


def host_statements(steps: Sequence[Step], shape: Shape, dequantize: str) -> str:
    """The body of a function that fills `y`. `dequantize` is a call that writes the first step's operand to `{}`.

    Each step that cannot work in place has a static array for its operand, so that the last of them writes to `y`.
    """
    shapes = [shape]
    for step in steps:
        shapes.append(step.result_shape(shapes[-1]))
    sizes = [math.prod(shape) for step, shape in zip(steps, shapes) if not _works_in_place(step)]
    statements = [f"static float $net_operand{index}[{size}];" for index, size in enumerate(sizes)]
    arrays = iter([*(f"$net_operand{index}" for index in range(len(sizes))), "y"])

    operand = next(arrays)
    statements.append(dequantize.format(operand))
    for step, operand_shape in zip(steps, shapes):
        target = operand if _works_in_place(step) else next(arrays)
        if not isinstance(step, Reshape):
            title = step.name if isinstance(step, HostCall) else type(step).__name__.lower()
            statements.append(f"/* {title} */\n{_statements(step, operand_shape, operand, target)}")
        operand = target
    return "\n".join(statements)
