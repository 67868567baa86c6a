"""Reads the `ConversionRecord` of a model's file, or of a torch module. No code is run for that.

The kind of calibration is stored. Whether `decode` keeps the winning class is stored only where `decode` itself is
missing. Elsewhere it is read from `decode` as it is now, since users may edit that.
"""

import ast
import inspect
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from bittrue.files import MAX_TEXT_BYTES, PathLike, existing, parsing, reading
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.graph.conversion_record import ENCODED_INPUTS, KEEP_WINNER, ConversionRecord
from bittrue.importer.source import kind_of, names_tflite, split_source, tflite_content
from bittrue.importer.tflite.coding import of_content

WRITTEN_BY_CONVERT = "Written by bittrue convert"
DESCRIBED_FROM_CONVERSION = "Its input is encoded as bittrue convert chose."
_MODULE_ATTRIBUTE = "_conversion_record"
_OPENING_BYTES = 500  # within which a model file or a description says who wrote it

# The forms of statement that `convert` writes into `decode`, as `ast.unparse` spells them
_SCALES_OUTPUT = re.compile(r"y(\d+) = torch\.as_tensor\(outputs\[\1\]\)\.float\(\) \* \d[\d.e+-]*")
_CALLS_FUNCTION = re.compile(r"y0 = (?:F|torch)\.(?P<name>\w+)\(y0(?:, (?P<arguments>[^()]*))?\)")
_SETS_OTHER_OUTPUT = re.compile(r"y[1-9]\d* = .*")
_RETURNS_IN_ORDER = re.compile(r"return \[y0(, y\d+)*\]")
_ALONG_AN_AXIS = {"softmax", "log_softmax", "normalize", "argmax"}
_CLASS_AXIS = re.compile(r"(dim=)?1(, keepdim=\w+)?")


def _says(path: Path, sentence: str) -> bool:
    if not path.is_file():
        return False
    with reading(path, "a model"), path.open("rb") as stream:
        return sentence.encode() in stream.read(_OPENING_BYTES)


def was_written_by_convert(path: Path) -> bool:
    """For a model file or a description."""
    return _says(path, WRITTEN_BY_CONVERT)


def is_from_conversion(path: Path) -> bool:
    """Whether `convert` wrote this model file or description, or the model that it describes."""
    return was_written_by_convert(path) or _says(path, DESCRIBED_FROM_CONVERSION)


def _keeps_winner(statement: str) -> bool:
    if any(form.fullmatch(statement) for form in (_SCALES_OUTPUT, _SETS_OTHER_OUTPUT, _RETURNS_IN_ORDER)):
        return True
    call = _CALLS_FUNCTION.fullmatch(statement)
    if call is None or call["name"] not in KEEP_WINNER:
        return False
    arguments = call["arguments"] or ""
    if call["name"] in _ALONG_AN_AXIS:
        return _CLASS_AXIS.fullmatch(arguments) is not None
    return "-" not in arguments  # a negative alpha or beta would reverse the order


def of_model_file(content: bytes) -> ConversionRecord:
    """From the text of a converted `model.py`."""
    with parsing.undisturbed():
        module = ast.parse(content)
    statements = []
    for node in module.body:
        if isinstance(node, ast.FunctionDef) and node.name == "decode":
            statements = node.body[1:] if ast.get_docstring(node) else node.body
    keeps_winner = all(_keeps_winner(ast.unparse(statement)) for statement in statements)
    return replace(ConversionRecord.found_in(content), decode_keeps_winner=keeps_winner)


def _of_export(model: PathLike) -> ConversionRecord | None:
    content = tflite_content(model) if names_tflite(model) else existing(split_source(model)[0], "model").read_bytes()
    if CONVERSION_ENTRY.encode() not in content and ENCODED_INPUTS.encode() not in content:
        return None
    record = ConversionRecord.found_in(content)
    coding = of_content(content, model) if names_tflite(model) else None
    if coding is None:
        return record
    return ConversionRecord.of_int8_model(record.calibration, coding.left_out[0])


def read_record(model: PathLike) -> ConversionRecord | None:
    """None for a model that does not come from a conversion."""
    path, _ = split_source(model)
    if kind_of(model) == "export":
        return _of_export(model)
    if not is_from_conversion(path):
        return None
    model_file = path if kind_of(model) == "code" else path.parent / "model.py"
    if was_written_by_convert(path) and was_written_by_convert(model_file):
        with reading(model_file, "a model file"):
            return of_model_file(existing(model_file, "model file", MAX_TEXT_BYTES).read_bytes())
    return ConversionRecord.found_in(existing(path, "model", MAX_TEXT_BYTES).read_bytes())


def attach(module: Any, record: ConversionRecord) -> None:
    """Give a torch module a record that no model file tells of, so that `of_module` finds it."""
    vars(module)[_MODULE_ATTRIBUTE] = record


def of_module(module: Any) -> ConversionRecord | None:
    """The record that was attached to a torch module, or else that of the model file which defines its class."""
    if _MODULE_ATTRIBUTE in vars(module):
        attached: ConversionRecord = vars(module)[_MODULE_ATTRIBUTE]
        return attached
    forward = type(module).forward
    if not inspect.isfunction(forward):
        return None
    docstring = forward.__globals__.get("__doc__") or ""
    if not docstring.startswith(WRITTEN_BY_CONVERT):
        return None
    model_file = Path(forward.__code__.co_filename)
    if was_written_by_convert(model_file):
        return read_record(model_file)
    return ConversionRecord.found_in(docstring.encode())  # the file is gone, or was named by a relative path
