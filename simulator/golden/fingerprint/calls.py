"""A torch call as text that does not depend on how the call is spelt.

The function gets its usual name, arguments are named after its signature, and those that have their default value are
left out, so that a parameter which another version of torch adds leaves no mark. Golden sets store this text, so it is
fixed for a format version.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from bittrue.files import sizes_text
from bittrue.layers.capture.tracing import Ref, Step
from bittrue.simulator.golden.fingerprint.arrangement import digest
from bittrue.simulator.golden.fingerprint.signatures import WITHOUT_EFFECT, bind

# torch's name for each of Python's binary operators, which come as methods such as __sub__, __rsub__ and __isub__.
_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "div": "div",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_SYNONYMS = _OPERATORS | {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "absolute": "abs",
    "clip": "clamp",
    "clamp_min": "clamp",
    "fix": "trunc",
    "invert": "bitwise_not",
    "expit": "sigmoid",
    "mm": "matmul",
    "bmm": "matmul",
    "concat": "cat",
    "concatenate": "cat",
}
_COMMUTATIVE = {
    *("add", "mul", "eq", "ne", "maximum", "minimum"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor"),
}
_COPIES = {"contiguous", "clone", "detach", "data", "cpu", "requires_grad", "positive", "pos"}
_CASTS = {
    "to",
    "type",
    "type_as",
    "float",
    "double",
    "half",
    "bfloat16",
    "long",
    "int",
    "short",
    "char",
    "byte",
    "bool",
}
_AXIS_PARAMETERS = {"dim", "dims", "dim0", "dim1"}
_PER_AXIS_PARAMETERS = {"kernel_size", "stride", "padding", "dilation", "output_size", "size", "scale_factor"}
_MOST_VALUES_SHOWN = 8  # of a constant. More are given by their digest
_DIGEST_TYPES = {"b": "?", "f": "<f8", "c": "<c16"}  # by NumPy's kind. Integers are hashed as "<i8"

TensorText = Callable[[Ref], str]  # gives the expression of a tensor that depends on the model's inputs


def constant_text(value: Any) -> str:
    """For anything that does not depend on the model's inputs. Equal numbers give equal text, whatever their types."""
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().resolve_conj()
        value = (dense.double() if dense.is_floating_point() else dense).numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.size <= _MOST_VALUES_SHOWN:
            return _argument_text(value.tolist(), str)
        checksum = digest(np.asarray(value), _DIGEST_TYPES.get(value.dtype.kind, "<i8"))
        return f"constant({sizes_text(value.shape)}, #{checksum[:16]})"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    with contextlib.suppress(AttributeError):
        return str(value.__name__)  # of a function or a class, whose repr may hold its address
    return repr(value)


def _argument_text(value: Any, tensor_text: TensorText) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(_argument_text(element, tensor_text) for element in value)}]"
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        return ":".join("" if part is None else _argument_text(part, tensor_text) for part in parts)
    return tensor_text(value) if isinstance(value, Ref) else constant_text(value)


def _normalized(parameter: str, value: Any, rank: int) -> Any:
    """Axes count from the front, and a list that repeats one number becomes that number."""
    if parameter not in _AXIS_PARAMETERS | _PER_AXIS_PARAMETERS:
        return value
    numbers = list(value) if isinstance(value, tuple | list) else [value]
    if not all(isinstance(number, int | float) for number in numbers):
        return value
    if parameter in _AXIS_PARAMETERS:
        numbers = [axis + rank if axis < 0 else axis for axis in numbers]
    return numbers[0] if len(set(numbers)) == 1 else numbers


def _as_torch_function(step: Step) -> tuple[str, tuple[Any, ...]]:
    """The name that the function has in `torch`, and the positional arguments in the order that it takes them."""
    name = step.name.strip("_").removeprefix("special_")
    args = step.args
    is_reflected_or_in_place = step.name.startswith(("__r", "__i")) and name[1:] in _OPERATORS
    if is_reflected_or_in_place:
        name = name[1:]
        if step.name.startswith("__r"):
            args = args[::-1]
    if step.target is Tensor.where and len(args) > 1:  # the function takes the condition first
        values, condition, *rest = args
        args = (condition, values, *rest)
    return _SYNONYMS.get(name, name), args


def _name_and_arguments(step: Step) -> tuple[str, dict[str, Any]]:
    """The function's usual name, and those of its arguments that matter, normalized."""
    name, args = _as_torch_function(step)
    given, defaults = bind(name, step.target, args, step.kwargs)
    operand = given.get("self")
    rank = len(operand.shape if isinstance(operand, Ref | Tensor) else step.outputs[0].shape)
    if name == "unsqueeze":  # its axis is one of the result's
        rank += 1
    if name in ("softmax", "log_softmax", "softmin") and given.get("dim") is None:
        given["dim"] = 0 if rank in (0, 1, 3) else 1  # as torch picks it
    if name in ("max", "min") and "other" in given:
        name = {"max": "maximum", "min": "minimum"}[name]

    arguments = {}
    for parameter, value in given.items():
        if value is None or parameter in WITHOUT_EFFECT:
            continue
        value = _normalized(parameter, value, rank)
        if parameter in defaults:
            default = _normalized(parameter, defaults[parameter], rank)
            if _argument_text(value, repr) == _argument_text(default, repr):
                continue
        arguments[parameter] = value
    if "dropout" in name:  # its defaults differ between torch and torch.nn.functional
        arguments["training"] = (defaults | given).get("training", True)
    return name, arguments


def copied_tensor(step: Step) -> Ref | None:
    """The tensor that the step returns unchanged, if it does."""
    operand = step.argument(0, "input")
    if not isinstance(operand, Ref) or operand.dtype != step.outputs[0].dtype:
        return None
    name = step.name.strip("_")
    if "dropout" in name:
        _, arguments = _name_and_arguments(step)
        return None if arguments["training"] else operand
    return operand if name in _COPIES | _CASTS else None


def call_text(step: Step, tensor_text: TensorText) -> str:
    """Such as `topk(<fc>, k=3, largest=False)`."""
    if step.name in _CASTS:
        return f"to({_argument_text(step.args[0], tensor_text)}, {step.outputs[0].dtype})"
    name, arguments = _name_and_arguments(step)
    texts = {parameter: _argument_text(value, tensor_text) for parameter, value in sorted(arguments.items())}
    unnamed = ["self", "other", *filter(str.isdecimal, texts)]
    operands = [texts[parameter] for parameter in unnamed if parameter in texts]
    keywords = [f"{parameter}={text}" for parameter, text in texts.items() if parameter not in unnamed]
    if name in _COMMUTATIVE and not keywords:
        operands.sort(reverse=True)
    return f"{name}({', '.join([*operands, *keywords])})"
