"""Reads the `ConversionRecord` of a model's file, or of a torch module. No code is run for that.

The kind of calibration is stored, and so is the encoding. Whether `decode` keeps the winning class is stored only
where `decode` itself is missing. Elsewhere it is read from `decode` as it is now, since users may edit that.
"""

import ast
import inspect
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from bittrue.files import MAX_TEXT_BYTES, PathLike, existing, place, reading
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.graph.conversion_record import ENCODED_INPUTS, ENCODING_ENTRY, ENCODING_LINE, KEEP_WINNER, ConversionRecord
from bittrue.graph.encoding import Encoding
from bittrue.importer.model_file import stored_encoding
from bittrue.importer.model_file.function_code import parse_without_docstrings
from bittrue.importer.source import kind_of, names_tflite, split_source, tflite_content
from bittrue.importer.tflite import coding

WRITTEN_BY_CONVERT = "Written by bittrue convert"
DESCRIBED_FROM_CONVERSION = "Its input is encoded as bittrue convert chose."
_MODULE_ATTRIBUTE = "_conversion_record"
_OPENING_BYTES = 500  # within which a model file or a description says who wrote it

# The forms of statement that earlier releases wrote into `decode`, as `ast.unparse` spells them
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


def _of_model_file(content: bytes) -> ConversionRecord:
    """From the text of a converted `model.py`."""
    record = ConversionRecord.found_in(content)
    encoding = stored_encoding.read_encoding(content)
    if encoding is not None and encoding.outputs:
        return ConversionRecord.of_encoding(record.calibration, encoding)
    statements = _statements_of("decode", content)
    keeps_winner = all(_keeps_winner(ast.unparse(statement)) for statement in statements)
    return replace(record, decode_keeps_winner=keeps_winner, encoding=encoding)


def _statements_of(function: str, content: bytes) -> list[ast.stmt]:
    """The body of the last function or method of this name."""
    module = parse_without_docstrings(content)
    found = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == function]
    return found[-1].body if found else []


def returns_its_last_layer(model_file: bytes) -> bool:
    """Whether a converted model's one output is that of its description: nothing follows or joins the last layers."""
    match _statements_of("forward", model_file)[-2:]:
        case [
            ast.Assign(targets=[ast.Name(id=result)], value=ast.Call(func=ast.Attribute(value=ast.Name(id="self")))),
            ast.Return(value=ast.Name(id=returned)),
        ]:
            return result == returned
    return False


def of_export(model: PathLike) -> ConversionRecord | None:
    """For an ONNX or TFLite file, whatever its name is."""
    path, _ = split_source(model)
    content = tflite_content(model) if names_tflite(model) else existing(path, "model").read_bytes()
    if CONVERSION_ENTRY.encode() not in content and ENCODED_INPUTS.encode() not in content:
        return None
    record = ConversionRecord.found_in(content)
    encoding = None
    if content[4:8] == b"TFL3":
        encoding = coding.read_encoding(content, model)
    elif ENCODING_ENTRY.encode() in content:
        from bittrue.files.onnx_reading import read_onnx  # this needs onnx

        entries = {entry.key: entry.value for entry in read_onnx(path).metadata_props}
        with place(path):
            encoding = Encoding.from_json(entries[ENCODING_ENTRY]) if ENCODING_ENTRY in entries else None
    if encoding is not None and encoding.outputs:
        return ConversionRecord.of_encoding(record.calibration, encoding)
    return replace(record, encoding=encoding)


def _of_description(path: Path) -> ConversionRecord:
    """One that `describe` wrote has the encoding in its opening comment."""
    content = existing(path, "model", MAX_TEXT_BYTES).read_bytes()
    _, label, rest = content.partition(b"# " + ENCODING_LINE.encode())
    encoding = None
    if label:
        text, *later_lines = rest.splitlines() or [b""]
        for line in itertools.takewhile(lambda line: line.startswith(b"#"), later_lines):
            if text.count(b"{") > text.count(b"}"):  # it was wrapped, and has no spaces of its own
                text += line.strip(b"# ")
        with place(path):
            encoding = Encoding.from_json(text)
    return replace(ConversionRecord.found_in(content), encoding=encoding)


def read_record(model: PathLike) -> ConversionRecord | None:
    """None for a model that does not come from a conversion."""
    path, _ = split_source(model)
    if kind_of(model) == "export":
        return of_export(model)
    if not is_from_conversion(path):
        return None
    is_code = kind_of(model) == "code"
    model_file = path if is_code else path.parent / "model.py"
    if not (was_written_by_convert(path) and was_written_by_convert(model_file)):
        return _of_description(path)
    content = existing(model_file, "model file", MAX_TEXT_BYTES).read_bytes()
    with reading(model_file, "a model file"), place(model_file):
        record = _of_model_file(content)
        if record.encoding is None or is_code or returns_its_last_layer(content):
            return record
    return replace(record, encoding=replace(record.encoding, outputs=()))


def attach(module: Any, record: ConversionRecord) -> None:
    """Give a torch module its record, so that `of_module` finds it, and its encoding as the attribute of that name."""
    vars(module)[_MODULE_ATTRIBUTE] = record
    if "encoding" not in dict(module.named_children()):
        vars(module)["encoding"] = record.encoding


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
