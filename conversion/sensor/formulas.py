"""The formula with which a user states a sensor, such as `x / 255`. It is parsed, and never run."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bittrue.files import InputError, in_words, parsing
from bittrue.files.values import Array
from bittrue.graph.encoding.stored import SENSOR_TYPES

_READING_NAMES = ("x", "pixel", "sample")
_NO_SENSOR = "none"
_EXAMPLES = 'x/255, x/127.5-1, "(x/255-[0.485,0.456,0.406])/[0.229,0.224,0.225]" or int16:x/32768'


@dataclass(frozen=True)
class Formula:
    """The float model takes `reading * scale + offset`. Both have one number, or one for each channel."""

    text: str
    dtype: str | None  # of the readings, if the text names it
    scale: Array
    offset: Array


class Request(NamedTuple):
    """What the user says of one input's sensor."""

    formula: Formula | None = None
    is_declined: bool = False  # whether the input is to be treated like any other, whatever its calibration shows


class _Affine(NamedTuple):
    scale: Array
    offset: Array

    @property
    def is_constant(self) -> bool:
        return not self.scale.any()


def _evaluate(node: ast.expr) -> _Affine:
    match node:
        case ast.Name(id=name) if name in _READING_NAMES:
            return _Affine(np.ones(1), np.zeros(1))
        case ast.Constant() | ast.List() | ast.Tuple():
            numbers = np.atleast_1d(ast.literal_eval(node))
            if numbers.dtype.kind not in "if" or numbers.ndim != 1 or not numbers.size:
                raise ValueError("it holds something other than numbers and lists of numbers")
            return _Affine(np.zeros(1), numbers.astype(np.float64))
        case ast.UnaryOp(op=ast.USub()):
            operand = _evaluate(node.operand)
            return _Affine(-operand.scale, -operand.offset)
        case ast.BinOp():
            return _combined(node.op, _evaluate(node.left), _evaluate(node.right))
    raise ValueError(f"'{ast.unparse(node)}' is neither x nor a number")


def _combined(operator: ast.operator, left: _Affine, right: _Affine) -> _Affine:
    if len({len(numbers) for numbers in (*left, *right)} - {1}) > 1:
        raise ValueError("its lists differ in length")
    match operator:
        case ast.Add():
            return _Affine(left.scale + right.scale, left.offset + right.offset)
        case ast.Sub():
            return _Affine(left.scale - right.scale, left.offset - right.offset)
        case ast.Mult() if left.is_constant or right.is_constant:
            return _Affine(left.scale * right.offset + right.scale * left.offset, left.offset * right.offset)
        case ast.Div() if right.is_constant:
            return _Affine(left.scale / right.offset, left.offset / right.offset)
        case ast.Pow() if left.is_constant and right.is_constant:
            return _Affine(left.scale, left.offset**right.offset)
    raise ValueError("it does more than scale x and add to it")


def _parse(text: str) -> Formula:
    dtype, _, expression = (part.strip() for part in text.rpartition(":"))
    try:
        if dtype and dtype not in SENSOR_TYPES:
            raise ValueError(f"the type ahead of the colon is not {in_words(SENSOR_TYPES)}")
        with parsing.undisturbed():
            tree = ast.parse(expression, mode="eval")
        with np.errstate(all="ignore"):
            scale, offset = np.broadcast_arrays(*_evaluate(tree.body))
            is_finite = np.isfinite(np.array([scale, offset], np.float32)).all()
            if not is_finite or (scale.astype(np.float32) <= 0).any():
                raise ValueError("it must be finite, and grow with x")
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        cause = "it is no arithmetic" if isinstance(error, SyntaxError) else error
        raise InputError(
            f"--sensor (sensor=) '{text}': {cause}. Write what the float model takes for the sensor's integer x, such "
            f"as {_EXAMPLES}."
        ) from error
    return Formula(text, dtype or None, scale, offset)


def _request(text: object) -> Request:
    if text is None:
        return Request()
    if not isinstance(text, str):
        raise InputError(f"sensor= is a {type(text).__name__}. Give a formula as text, such as {_EXAMPLES}.")
    if text.strip().lower() == _NO_SENSOR:
        return Request(is_declined=True)
    return Request(_parse(text))


def parse_requests(stated: str | Sequence[str | None] | None) -> list[Request]:
    """One for each text. None, as an item, leaves that input's sensor to its calibration."""
    if stated is None:
        return []
    return [_request(text) for text in (stated if isinstance(stated, list | tuple) else [stated])]
