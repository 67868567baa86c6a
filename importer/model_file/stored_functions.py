"""The `encode` and `decode` that earlier releases wrote out in a `model.py`, read without running that file.

A description is data, so naming one must not run the code beside it. Those releases wrote both functions as
straight-line tensor arithmetic. This module parses them, and interprets exactly the forms that were written.
"""

import ast
import operator
from pathlib import Path
from typing import Any

import torch

from bittrue.files import MAX_TEXT_BYTES, InputError, brief, existing, reading
from bittrue.layers.capture.graph_module import Call

_FUNCTION_NAMES = {
    *("as_tensor", "tensor", "round", "clone", "flatten", "reshape", "permute", "pad", "max_pool1d", "max_pool2d"),
    *("softmax", "log_softmax", "sigmoid", "logsigmoid", "tanh", "hardsigmoid", "hardswish", "silu", "gelu", "elu"),
    *("selu", "celu", "mish", "leaky_relu", "softplus", "softsign", "normalize", "exp", "log", "argmax"),
    *("add", "sub", "rsub", "mul", "div", "neg", "clamp"),
}
_METHOD_NAMES = {"float", "clamp", "to", "reshape"}
_OPERATORS = {ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def evaluate(node: ast.expr | None, variables: dict[str, Any]) -> Any:
    """The value of an expression in one of the forms that were written. Any other raises."""

    def value(part: ast.expr | None) -> Any:
        return evaluate(part, variables)

    match node:
        case None:
            return None
        case ast.Name(id=name):
            return variables[name]
        case ast.Attribute(value=ast.Name(id="torch"), attr="int8"):
            return torch.int8
        case ast.Tuple(elts=items):
            return tuple(map(value, items))
        case ast.List(elts=items):
            return list(map(value, items))
        case ast.Slice(lower=start, upper=stop, step=step):
            return slice(value(start), value(stop), value(step))
        case ast.Subscript(value=indexed, slice=index):
            return value(indexed)[value(index)]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=arguments, keywords=keywords):
            args = tuple(map(value, arguments))
            kwargs = {str(keyword.arg): value(keyword.value) for keyword in keywords}
            if isinstance(owner, ast.Name) and owner.id in ("torch", "F") and name in _FUNCTION_NAMES:
                return Call(f"{owner.id}.{name}", args, kwargs)()
            if name in _METHOD_NAMES:
                return getattr(torch.Tensor, name)(value(owner), *args, **kwargs)
            raise ValueError(f"it calls {name}")
    return ast.literal_eval(node)


def _execute(function: ast.FunctionDef, argument: Any) -> Any:
    (parameter,) = function.args.args
    variables = {parameter.arg: argument}
    for statement in function.body:
        match statement:
            case ast.Expr(value=ast.Constant()):
                pass  # the docstring
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                variables[name] = evaluate(value, variables)
            case ast.If(test=ast.Compare(ops=[ast.NotEq()], comparators=[expected]), body=[ast.Raise()]):
                shape = ast.literal_eval(expected)
                if tuple(argument.shape[1:]) != shape:
                    raise ValueError(f"the input is no batch of {shape}")
            case ast.Return(value=value):
                return evaluate(value, variables)
            case _:
                raise ValueError(f"line {statement.lineno} was not written by bittrue convert")
    raise ValueError("it returns nothing")


class StoredFunctions:
    """The functions in the model file of a conversion with one input."""

    def __init__(self, path: Path, suits_description: bool) -> None:
        """`suits_description` says whether the model's output is the description's, so that `decode` applies."""
        self._path = path
        self._suits_description = suits_description
        content = existing(path, "model file", MAX_TEXT_BYTES).read_bytes()
        with reading(path, "a model file"):
            nodes = ast.walk(ast.parse(content))
        self._functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}

    def encode(self, x: Any) -> Any:
        return self._call("encode", x)

    def decode(self, outputs: Any) -> Any:
        if not self._suits_description:
            raise InputError(
                f"{self._path}: has several outputs or computes after its last layer, so its decode does not suit the "
                "outputs of the description. Name this file as the model."
            )
        return self._call("decode", outputs)

    def _call(self, name: str, argument: Any) -> Any:
        try:
            return _execute(self._functions[name], argument)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{self._path}: its {name} cannot be applied for the description: {brief(error)}. Give the float "
                "model's inputs. If the file was edited, name it as the model, so that it is run."
            ) from error
