"""The encoding in a converted `model.py`: the text that `convert` writes for it, and how that is read back as data.

The file holds the encoding once, as the literal in `ENCODING`, and its `encode` and `decode` only apply that. So an
edit of the literal changes the functions and the data alike. A function that was edited no longer is what the literal
says, and the literal then does not count for it. The file is parsed, and never run.
"""

import ast
import pprint
from dataclasses import replace
from typing import Any

from bittrue.files import InputError
from bittrue.graph.encoding import Encoding
from bittrue.importer.model_file.function_code import code_of, parse_without_docstrings

_IMPORTS = "import torch\nimport bittrue\n"
_ASSIGNMENT = "ENCODING = bittrue.Encoding.from_json({})\n"
_LINE_WIDTH = 110

# Files are recognized by this very code. A release that changes it must go on recognizing this form.
_FUNCTIONS = '''
def encode(*inputs):
    """A batch for each of the float model's inputs, as the chip's integers."""
    encoded = ENCODING.encode(*inputs)
    return tuple(map(torch.from_numpy, encoded)) if isinstance(encoded, tuple) else torch.from_numpy(encoded)


def decode(outputs):
    """The list that bittrue.Simulator.run returns, as the float model's outputs."""
    return [torch.from_numpy(y) for y in ENCODING.decode(outputs)]
'''


def source_text(encoding: Encoding) -> str:
    """`ENCODING`, `encode` and `decode`, for a file that imports `torch` and `bittrue`."""
    literal = pprint.pformat(encoding.to_json(), width=_LINE_WIDTH, compact=True, sort_dicts=False)
    indented = "".join(f"    {line}\n" for line in literal.splitlines())
    return _ASSIGNMENT.format("\n" + indented) + "\n" + _FUNCTIONS


def _take_literal(module: ast.Module) -> Any:
    """The literal in `ENCODING`, which is taken out of the tree. None if the file has none."""
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="ENCODING")], value=ast.Call(args=[argument]) as call):
                try:
                    literal = ast.literal_eval(argument)
                except (ValueError, TypeError):  # it is computed, which only running the file can do
                    return None
                call.args = []
                return literal
    return None


def _is_as_written(function: str, module: ast.Module) -> bool:
    """An import sorter may have reordered the lines."""
    written = parse_without_docstrings(_IMPORTS + _ASSIGNMENT.format("") + _FUNCTIONS)
    return sorted(code_of(function, module).splitlines()) == sorted(code_of(function, written).splitlines())


def read_encoding(content: bytes) -> Encoding | None:
    """None if `encode` was edited, or if the file has no `ENCODING`. If `decode` was edited, there are no outputs."""
    module = parse_without_docstrings(content)
    literal = _take_literal(module)
    if literal is None or not _is_as_written("encode", module):
        return None
    if not isinstance(literal, dict):
        raise InputError("its ENCODING is not made from a dict. Undo any edit of it, or convert the model again.")
    encoding = Encoding.from_json(literal)
    return encoding if _is_as_written("decode", module) else replace(encoding, outputs=())
