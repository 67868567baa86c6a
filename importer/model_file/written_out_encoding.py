"""The encoding of a `model.py` whose `encode` and `decode` an earlier release wrote out as statements.

The file is parsed, and never run. Only the very forms that were written are read, so an edited function has none.
"""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from bittrue.files import BittrueError
from bittrue.files.values import Shape
from bittrue.graph.encoding import Encoding, HostCall, InputEncoding, Move, Numbers, OutputDecoding
from bittrue.graph.model import Model
from bittrue.importer.model_file.function_code import code_of, parse_without_docstrings
from bittrue.importer.model_file.stored_functions import evaluate
from bittrue.layers.capture.encoding_steps import step_of
from bittrue.layers.capture.graph_module import Call

_IMPORTS = ("import torch", "import torch.nn.functional as F")
_NOT_AS_WRITTEN = (BittrueError, ValueError, TypeError, LookupError, AttributeError, RuntimeError)

# As `ast.unparse` spells them, with NAME for the variable and INDEX for its number
_CONSTANT = r"torch\.tensor\([^()]*\)(?:\.reshape\(\([-, 1]*\)\))?"
_CHECKS_SHAPE = r"if tuple\(torch\.as_tensor\(NAME\)\.shape\[1:\]\) != (\(.*\)):\n    raise ValueError\(.*\)"
_AS_FLOAT = r"torch\.as_tensor\(NAME\)\.float\(\)"
_QUANTIZES = (
    rf"NAME = torch\.round\((?:{_AS_FLOAT}|\({_AS_FLOAT} - ({_CONSTANT})\)) / ({_CONSTANT})\)"
    r"\.clamp\(-128, 127\)\.to\(torch\.int8\)"
)
_SCALES = r"NAME = torch\.as_tensor\(outputs\[INDEX\]\)\.float\(\) \* (\d[\d.e+-]*)"


def _function(name: str, module: ast.Module) -> ast.FunctionDef:
    """The function, which must use nothing of its file but torch."""
    statements = parse_without_docstrings(code_of(name, module)).body
    (function,) = [statement for statement in statements if ast.unparse(statement) not in _IMPORTS]
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        raise ValueError(f"{name} is no plain function")
    return function


def _take_match(pattern: str, variable: str, statements: list[ast.stmt]) -> re.Match[str] | None:
    """Match the first statement, and take it out of the list if it fits."""
    found = re.fullmatch(pattern.replace("NAME", variable), ast.unparse(statements[0]))
    if found is not None:
        del statements[0]
    return found


def _call_on(variable: str, statement: ast.stmt) -> Call | None:
    """For a statement that replaces the variable by a function of it."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=target)], value=value) if target == variable:
            match value:
                case ast.Subscript(value=ast.Name(id=operand), slice=index) if operand == variable:
                    indices = evaluate(index, {})
                    if all(whole == slice(None) for whole in indices[:-1]):
                        return Call("operator.getitem", (indices,))
                case ast.Call(func=function, args=[ast.Name(id=operand), *others]) if operand == variable:
                    arguments = tuple(map(ast.literal_eval, others))
                    options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in value.keywords}
                    return Call(ast.unparse(function), arguments, options)
    return None


def _take_steps(variable: str, shape: Shape, statements: list[ast.stmt]) -> tuple[HostCall | Move, ...]:
    steps = []
    while (call := _call_on(variable, statements[0])) is not None:
        step = step_of(call, shape)
        if not isinstance(step, HostCall) and (call.kwargs or len(call.args) > 1):
            raise ValueError("a move has options")
        if call.function == "torch.flatten" and call.args != (1,):
            raise ValueError("it flattens other axes")
        steps.append(step)
        shape = step.result_shape(shape)
        del statements[0]
    return tuple(steps)


def _numbers(constant: Tensor) -> Numbers:
    return constant.flatten().tolist() if constant.ndim else float(constant)


def _input(variable: str, encoded_shape: Shape, statements: list[ast.stmt]) -> InputEncoding:
    """Without a layout, nothing states the shape, which then is the model's own."""
    shape_check = _take_match(_CHECKS_SHAPE, variable, statements)
    shape = encoded_shape if shape_check is None else ast.literal_eval(shape_check[1])
    formula = _take_match(_QUANTIZES, variable, statements)
    if formula is None:
        raise ValueError("it quantizes in another way")
    origin_text, scale_text = formula.groups(default="torch.tensor(0.0)")
    origin, scale = (evaluate(ast.parse(text, mode="eval").body, {}) for text in (origin_text, scale_text))
    # A constant with a number for each channel has the axes from the channels' on.
    (rank,) = {constant.ndim for constant in (origin, scale) if constant.ndim} or {len(shape)}
    steps = _take_steps(variable, shape, statements)
    layout = tuple(step for step in steps if not isinstance(step, HostCall))
    if layout != steps:
        raise ValueError("it computes after quantizing")
    return InputEncoding(shape, _numbers(scale), _numbers(origin), axis=len(shape) - rank, layout=layout)


def _inputs(function: ast.FunctionDef, shapes: Sequence[Shape]) -> tuple[InputEncoding, ...]:
    variables = [argument.arg for argument in function.args.args]
    statements = list(function.body)
    inputs = tuple(_input(variable, shape, statements) for variable, shape in zip(variables, shapes, strict=True))
    returned = variables[0] if len(variables) == 1 else f"({', '.join(variables)})"
    if list(map(ast.unparse, statements)) != [f"return {returned}"]:
        raise ValueError("it has other statements")
    return inputs


def _outputs(function: ast.FunctionDef, model: Model) -> tuple[OutputDecoding, ...]:
    statements = list(function.body)
    outputs = []
    for index, shape in enumerate(model.output_shapes):
        scaling = _take_match(_SCALES.replace("INDEX", str(index)), f"y{index}", statements)
        if scaling is None:
            raise ValueError("it scales in another way")
        outputs.append(OutputDecoding(shape, float(scaling[1]), host=_take_steps(f"y{index}", shape, statements)))
    returned = ", ".join(f"y{index}" for index in range(len(outputs)))
    if list(map(ast.unparse, statements)) != [f"return [{returned}]"]:
        raise ValueError("it has other statements")
    return tuple(outputs)


def read_encoding(content: bytes, model: Model) -> Encoding | None:
    """`model` is the one in that file. The result is as that of `stored_encoding.read_encoding`."""
    module = parse_without_docstrings(content)
    try:
        encoding = Encoding(_inputs(_function("encode", module), model.input_shapes), outputs=())
        encoding = Encoding.from_json(encoding.to_json())  # which checks it
    except _NOT_AS_WRITTEN:
        return None
    try:
        return replace(encoding, outputs=_outputs(_function("decode", module), model))
    except _NOT_AS_WRITTEN:
        return encoding
