"""Name the arguments of a torch call, whether they were given by position or by keyword.

A function that is written in Python has one signature. A built-in one has those of the overloads of its ATen operator,
and the one that suits the arguments best is taken.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bittrue.layers.capture.tracing import Ref

# Arguments that do not change the numbers of the result.
WITHOUT_EFFECT = {"inplace", "out", "_stacklevel", "device", "requires_grad", "memory_format", "return_indices"}
_KEYWORD_SYNONYMS = {"input": "self", "axis": "dim", "keepdims": "keepdim", "train": "training"}
_NO_DEFAULT = inspect.Parameter.empty
# Words of a schema's type that can take a Python value of each type. Any other value is taken for a number.
_SCHEMA_WORDS: dict[type, list[str]] = {bool: ["bool"], float: ["float", "number"], str: ["str"]}


class BoundCall(NamedTuple):
    given: dict[str, Any]
    defaults: dict[str, Any]  # of all the parameters that have one


class _Parameter(NamedTuple):
    name: str
    default: Any
    is_positional: bool
    schema_type: str = ""  # such as "Tensor" or "Optional[List[int]]". Empty for a Python function's


def _python_signature(function: Any) -> list[_Parameter] | None:
    """None for a built-in function, an operator method, or a function that only passes its arguments on."""
    if not inspect.isfunction(function) or function.__name__.startswith("__"):
        return None
    signature = []
    for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return None
        signature.append(_Parameter(parameter.name, parameter.default, parameter.kind != parameter.KEYWORD_ONLY))
    return signature


def _aten_signatures(name: str) -> Iterator[list[_Parameter]]:
    try:
        operator = getattr(torch.ops.aten, name)
        overloads = operator.overloads()
    except AttributeError:  # there is no operator of this name
        return
    for overload in overloads:
        signature = []
        for argument in getattr(operator, overload)._schema.arguments:
            default = argument.default_value if argument.has_default_value() else _NO_DEFAULT
            signature.append(_Parameter(argument.name, default, not argument.kwarg_only, str(argument.type)))
        # An overload without tensors is TorchScript's, for numbers and lists.
        if any("Tensor" in parameter.schema_type for parameter in signature):
            yield signature


def _suits(value: Any, schema_type: str) -> bool:
    if isinstance(value, tuple | list):
        element_type = schema_type.replace("List", "")
        return "List" in schema_type and all(_suits(element, element_type) for element in value)
    if isinstance(value, Ref | Tensor):
        return "Tensor" in schema_type and "List" not in schema_type
    return any(word in schema_type for word in _SCHEMA_WORDS.get(type(value), ["int", "float", "number"]))


def _usual_name(keyword: str) -> str:
    return _KEYWORD_SYNONYMS.get(keyword, keyword)


def _try_to_bind(
    parameters: dict[str, _Parameter], args: tuple[Any, ...], keywords: dict[str, Any]
) -> BoundCall | None:
    """None if an argument is left over, is given twice, or is missing."""
    positional_names = [name for name, parameter in parameters.items() if parameter.is_positional]
    given = dict(zip(positional_names, args)) | keywords
    defaults = {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not _NO_DEFAULT
    }
    if len(given) != len(args) + len(keywords) or given.keys() | defaults.keys() != parameters.keys():
        return None
    return BoundCall(given, defaults)


def bind(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundCall:
    """`name` is the function's in `torch`. If no signature fits, the positional arguments are named 000, 001, ..."""
    keywords = {_usual_name(key): value for key, value in kwargs.items() if key not in WITHOUT_EFFECT}
    python_signature = _python_signature(function)
    candidates = []
    for signature in _aten_signatures(name) if python_signature is None else [python_signature]:
        parameters = {_usual_name(parameter.name): parameter for parameter in signature}
        bound = _try_to_bind(parameters, args, keywords)
        if bound is not None:
            misfits = sum(not _suits(value, parameters[key].schema_type) for key, value in bound.given.items())
            preference = (misfits, len(parameters), list(parameters))  # the names only break ties
            candidates.append((preference, bound))
    if not candidates:
        numbered = {f"{index:03}": value for index, value in enumerate(args)}
        return BoundCall(numbered | keywords, defaults={})
    _, best = min(candidates, key=lambda candidate: candidate[0])
    return best
