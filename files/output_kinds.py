"""How bittrue's own output files are told from all others: by their content, and never by their names.

Checkpoints, policies and C headers are told beside the code that writes them.
"""

import json
import re
import zipfile
from pathlib import Path

from bittrue.files.outputs import Kind
from bittrue.files.paths import existing
from bittrue.files.seals import with_unix_line_endings
from bittrue.files.tflite.metadata import INDICES_ENTRY

# The keys that each report has had in every release. A report may have more.
_REPORT_KEYS = {
    "export": {"path", "mode", "exactness", "compared", "size"},
    "run": {"path", "count", "engine", "shapes"},
    "compare and demo": {"equal", "count", "first", "checks", "changes", "notes"},
    "evaluate": {"count", "top1", "confusion", "seconds", "samples_per_second", "engine"},
    "inspect": {"device", "fits", "layers", "totals", "limits", "violations"},
    "diff": {"description", "equal", "differences", "matched", "first"},
    "describe": {"folder", "device", "layers", "options", "command", "cycles"},
    "firmware": {"folder", "device", "name", "files", "exact", "notes"},
    "quantize": {"path", "method", "layers"},
    "quantize --check": {"equal", "layers"},
    "convert": {"device", "inputs", "outputs", "layers", "rewrites", "files"},
    "golden record": {"path", "mode", "vectors", "coverage"},
    "golden check and update": {"equal", "sets"},
}
RUN_RESULT_MARK = b"Written by bittrue run"  # the comment of its zip archive
_RUN_ARRAY = re.compile(r"(output\d+|layer/.*)\.npy")
_TFLITE_LABELS = b'{"mode":"tflite","exactness":'  # the start of the metadata that only an export has


def _start(path: Path, size: int) -> bytes:
    with path.open("rb") as stream:
        return with_unix_line_endings(stream.read(size))


def _is_json_report(path: Path) -> bool:
    if not _start(path, 100).lstrip().startswith(b"{"):
        return False
    keys = json.loads(existing(path, "report").read_bytes()).keys()
    return any(required <= keys for required in _REPORT_KEYS.values())


def _is_junit_report(path: Path) -> bool:
    return re.match(rb'<\?xml[^>]*\?>\s*<testsuites name="bittrue"', _start(path, 200)) is not None


def _is_html_report(path: Path) -> bool:
    start = _start(path, 1000)
    has_our_head = b"default-src 'none'" in start and b"<title>bittrue " in start
    return start.startswith(b"<!doctype html>") and has_our_head


def _is_run_result(path: Path) -> bool:
    """Only the mark tells it from a board's outputs: without that, it has the bytes that `numpy.savez` writes."""
    with zipfile.ZipFile(path) as archive:
        has_only_results = all(_RUN_ARRAY.fullmatch(name) for name in archive.namelist())  # nothing was appended
        return archive.comment == RUN_RESULT_MARK and has_only_results


def _is_export(path: Path) -> bool:
    import onnx  # which is slow to import, and of no use to the other kinds

    from bittrue.files import onnx_cases, onnx_metadata

    content = existing(path, "export").read_bytes()
    if content[4:8] == b"TFL3":
        return _TFLITE_LABELS in content or INDICES_ENTRY.encode() in content
    # A golden set and a reduced layer hold an export, but as one part of a whole.
    real = path.resolve()
    if real.name == onnx_cases.MODEL and any(real.parent.glob(onnx_cases.VECTOR_FOLDERS)):
        return False
    model = onnx.load_from_string(content)
    return model.producer_name == "bittrue" and "mode" in onnx_metadata.properties(model)


JSON_REPORT = Kind("a JSON report of bittrue's", _is_json_report)
JUNIT_REPORT = Kind("a JUnit report of bittrue's", _is_junit_report)
HTML_REPORT = Kind("an HTML report of bittrue's", _is_html_report)
RUN_RESULT = Kind("an earlier result of bittrue run", _is_run_result)
EXPORT = Kind("an earlier result of bittrue export", _is_export)
