"""A torch call as text that does not depend on how the call is spelt.

Arguments are named after the function's signature, and those that have their default value are left out, so a
parameter that another version of torch adds leaves no mark. Golden sets store this text.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bittrue.files import sizes_text
from bittrue.layers.capture.tracing import Ref, Step
from bittrue.simulator.golden.fingerprint.arrangement import digest

_OPERATORS = {  # Python's names, as in __rsub__ and __iand__
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_SYNONYMS = {
    **_OPERATORS,
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"absolute": "abs", "clip": "clamp", "clamp_min": "clamp", "fix": "trunc", "invert": "bitwise_not"},
    **{"expit": "sigmoid", "mm": "matmul", "bmm": "matmul", "concat": "cat", "concatenate": "cat"},
}
_KEYWORDS = {"input": "self", "axis": "dim", "keepdims": "keepdim", "train": "training"}
_NO_EFFECT = {"inplace", "out", "_stacklevel", "device", "requires_grad", "memory_format", "return_indices"}
_COMMUTATIVE = {"add", "mul", "eq", "ne", "maximum", "minimum"} | {
    f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "xor")
}
_AXES = {"dim", "dims", "dim0", "dim1"}
_PER_AXIS = {"kernel_size", "stride", "padding", "dilation", "output_size", "size", "scale_factor"}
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
_MOST_SHOWN = 8  # values of a constant; more are given by their digest


class _Parameter(NamedTuple):
    name: str
    default: Any  # inspect.Parameter.empty if it has none
    positional: bool
    kind: str = ""  # as torch's schemas have it: "Tensor", "Optional[List[int]]"


def _signatures(name: str, function: Any) -> Iterator[list[_Parameter]]:
    """That of a function which is written in Python, or else those of torch's operator of this name."""
    if inspect.isfunction(function) and not function.__name__.startswith("__"):
        found = inspect.signature(function, follow_wrapped=False).parameters.values()
        if not any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in found):
            yield [_Parameter(x.name, x.default, x.kind != x.KEYWORD_ONLY) for x in found]
            return
    operator: Any = getattr(torch.ops.aten, name, None)
    for overload in operator.overloads() if hasattr(operator, "overloads") else ():
        arguments, empty = getattr(operator, overload)._schema.arguments, inspect.Parameter.empty
        defaults = (x.default_value if x.has_default_value() else empty for x in arguments)
        signature = [_Parameter(x.name, y, not x.kwarg_only, str(x.type)) for x, y in zip(arguments, defaults)]
        if any("Tensor" in x.kind for x in signature):  # the others are TorchScript's, for numbers and lists
            yield signature


def _suits(value: Any, kind: str) -> bool:
    if isinstance(value, tuple | list):
        return "List" in kind and all(_suits(element, kind.replace("List", "")) for element in value)
    if isinstance(value, Ref | Tensor):
        return "Tensor" in kind and "List" not in kind
    kinds = {bool: ["bool"], float: ["float", "number"], str: ["str"]}.get(type(value), ["int", "float", "number"])
    return any(word in kind for word in kinds)


def _bind(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """The arguments and the defaults by name, after the signature that suits them best. Without one, by position."""
    keywords = {_KEYWORDS.get(key, key): x for key, x in kwargs.items() if key not in _NO_EFFECT}
    fitting = []
    for signature in _signatures(name, function):
        parameters = {_KEYWORDS.get(x.name, x.name): x for x in signature}
        positional = [key for key, x in parameters.items() if x.positional][: len(args)]
        given = {**dict(zip(positional, args)), **keywords}
        defaults = {key: x.default for key, x in parameters.items() if x.default is not inspect.Parameter.empty}
        if len(given) == len(args) + len(keywords) and given.keys() | defaults.keys() == parameters.keys():
            misfits = sum(not _suits(x, parameters[key].kind) for key, x in given.items())
            fitting.append(((misfits, len(parameters), list(parameters)), given, defaults))
    if not fitting:
        return {**{f"{index:03}": x for index, x in enumerate(args)}, **keywords}, {}
    return min(fitting, key=lambda option: option[0])[1:]


def constant(value: Any) -> str:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().resolve_conj()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if isinstance(value, np.ndarray | np.generic):
        if value.size <= _MOST_SHOWN:
            return _text(value.tolist(), str)
        kind = {"b": "?", "f": "<f8", "c": "<c16"}.get(value.dtype.kind, "<i8")
        return f"constant({sizes_text(value.shape)}, #{digest(np.asarray(value), kind)[:16]})"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(getattr(value, "__name__", repr(value)))  # a function's repr holds its address


def _text(value: Any, origin: Callable[[Ref], str]) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(_text(element, origin) for element in value)}]"
    if isinstance(value, slice):
        return ":".join("" if end is None else _text(end, origin) for end in (value.start, value.stop, value.step))
    return origin(value) if isinstance(value, Ref) else constant(value)


def _plain(key: str, value: Any, rank: int) -> Any:
    """Axes count from the front, and a list that repeats one size is that size."""
    if key not in _AXES | _PER_AXIS:
        return value
    values = list(value) if isinstance(value, tuple | list) else [value]
    if not all(isinstance(x, int | float) for x in values):
        return value
    values = [x + rank if key in _AXES and x < 0 else x for x in values]
    return values[0] if len(set(values)) == 1 else values


def _function(step: Step) -> tuple[str, tuple[Any, ...]]:
    """The name that the function has in `torch`, and the arguments in the order that it takes them."""
    name, args = step.name.strip("_").removeprefix("special_"), step.args
    if step.name.startswith(("__r", "__i")) and name[1:] in _OPERATORS:
        name, args = name[1:], args[::-1] if name[0] == "r" else args
    if step.target is Tensor.where and len(args) > 1:
        args = (args[1], args[0], *args[2:])
    return _SYNONYMS.get(name, name), args


def _arguments(step: Step) -> tuple[str, dict[str, Any]]:
    """The function's name, and those of its arguments that matter."""
    name, args = _function(step)
    given, defaults = _bind(name, step.target, args, step.kwargs)
    first = given.get("self")
    rank = len((first if isinstance(first, Ref | Tensor) else step.outputs[0]).shape)
    rank += name == "unsqueeze"
    if name in ("softmax", "log_softmax", "softmin") and given.get("dim") is None:
        given["dim"] = 0 if rank in (0, 1, 3) else 1  # as torch picks it
    if name in ("max", "min") and "other" in given:
        name += "imum"

    def is_default(key: str, value: Any) -> bool:
        return key in defaults and _text(value, repr) == _text(_plain(key, defaults[key], rank), repr)

    plain = {key: _plain(key, x, rank) for key, x in given.items() if x is not None and key not in _NO_EFFECT}
    matter = {key: x for key, x in plain.items() if not is_default(key, x)}
    if "dropout" in name:  # its defaults differ between torch and torch.nn.functional
        matter["training"] = {**defaults, **given}.get("training", True)
    return name, matter


def copied(step: Step) -> Ref | None:
    """The tensor that the step returns unchanged, if it does."""
    first, name = step.argument(0, "input"), step.name.strip("_")
    if not isinstance(first, Ref) or first.dtype != step.outputs[0].dtype:
        return None
    is_idle_dropout = "dropout" in name and not _arguments(step)[1]["training"]
    return first if name in _COPIES | _CASTS or is_idle_dropout else None


def describe(step: Step, origin: Callable[[Ref], str]) -> str:
    """Such as `topk(<fc>, k=3, largest=False)`. `origin` gives the text of a tensor that depends on the inputs."""
    if step.name in _CASTS:
        return f"to({_text(step.args[0], origin)}, {step.outputs[0].dtype})"
    name, arguments = _arguments(step)
    texts = {key: _text(value, origin) for key, value in sorted(arguments.items())}
    operands = [texts.pop(key) for key in ("self", "other", *filter(str.isdecimal, texts)) if key in texts]
    if name in _COMMUTATIVE and not texts:
        operands.sort(reverse=True)
    return f"{name}({', '.join([*operands, *(f'{key}={text}' for key, text in texts.items())])})"
