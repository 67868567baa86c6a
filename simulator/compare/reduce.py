"""Save the first layer that differs as an ONNX test case of its own, for a bug report.

The case holds that one layer, the input on which it first differs, and the output that is expected. The layer is cut
from the ONNX file that differs, so that the case shows the file's fault or the runtime's. Where there is no such file,
the layer is exported afresh.
"""

import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnx

from bittrue.exporter.modes import MODES, Options
from bittrue.exporter.onnx.integer import writer
from bittrue.files import UnsupportedError, onnx_cases, onnx_metadata, warn
from bittrue.files.onnx_reading import cut
from bittrue.files.output_folders import FolderKind
from bittrue.files.outputs import Overwrite
from bittrue.files.values import Array, Batch, split
from bittrue.graph import interpreter
from bittrue.graph.graph import Output
from bittrue.graph.model import Model, Run
from bittrue.simulator.compare.results import Check, Comparison
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import open_file
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile
from bittrue.simulator.reference import with_reference

_GRAPH_NAME = "reduced layer"  # the search for golden sets tells a case from a set by this
_TENSOR_FILES = r"test_data_set_\d+/(input|output)_\d+\.pb"


def _find_unrecorded(folder: Path) -> dict[str, bool]:
    """The tensors of any other test case, which must not stay beside this model. None is known to be unchanged."""
    names = [path.relative_to(folder).as_posix() for path in folder.glob(f"{onnx_cases.VECTOR_FOLDERS}/*.pb")]
    return {name: False for name in names if re.fullmatch(_TENSOR_FILES, name)}


_CASE_FOLDER = FolderKind("compare", rf"model\.onnx|data\.json|{_TENSOR_FILES}", _find_unrecorded)


def _case_from_file(file: onnx.ModelProto, layer: str, batch: Batch, expected: Run) -> dict[str, bytes]:
    stored_layers = onnx_metadata.stored_layers(file)
    tensors: dict[str, Array] = {}  # as the file stores them
    for name, stored in stored_layers.items():
        if name in expected.layers:
            tensors[stored.tensor] = expected.layers[name] * 2.0**stored.exponent + stored.offset
    for port, values in zip(file.graph.input, batch):
        tensors[port.name] = values
    output = stored_layers[layer].tensor
    case = cut(file, [name for name in tensors if name != output], [output])
    case.graph.name = _GRAPH_NAME
    return onnx_cases.as_files(case, [tensors[port.name] for port in case.graph.input], [tensors[output]])


def _case_from_graph(model: Model, layer: str, batch: Batch, expected: Run) -> dict[str, bytes]:
    graph = model.graph
    body = tuple(node for node in graph.nodes if node.layer == layer)
    body_names = {node.name for node in body}
    operands = {name: graph.values[name] for node in body for name in node.inputs if name not in body_names}
    if not all(value.is_byte or value.dtype == "float32" for value in operands.values()):
        raise UnsupportedError(f"{layer}: takes values wider than 8 bits, so it cannot be saved alone.")
    case = writer.build(replace(graph, inputs=operands, nodes=body, outputs=(Output(layer),)), model.target.name)
    case.graph.name = _GRAPH_NAME
    tensors = interpreter.with_glue(graph, batch, expected.layers)
    return onnx_cases.as_files(case, [tensors[name] for name in operands], [tensors[layer]])


def _case_from_runtime(file: QuantizedOnnxFile, layer: str, batch: Batch, expected: Run) -> dict[str, bytes]:
    """Cut from the file itself, the layer might be fused differently, and then not differ."""
    case = file.layer_alone(layer, batch, expected.layers[layer])
    case.model.graph.name = _GRAPH_NAME
    return onnx_cases.as_one_vector(case.model, case.inputs, [case.expected])


def _failed_onnx_file(model: Model, failed: Check, against: Path | None) -> onnx.ModelProto | QuantizedOnnxFile | None:
    """None if what differs is an engine, a TFLite file, or an export that is written from the graph anyway."""
    if against is not None:
        file = open_file(against, model, model.lowered)
        if isinstance(file, QuantizedOnnxFile):
            return file
        return file.model if isinstance(file, OnnxFile) and not file.has_state else None
    if failed.name == "mode full":
        return onnx.load_from_string(MODES["full"].build(model, Options()))
    if isinstance(model.file, QuantizedOnnxFile) and failed.name.startswith(model.file.name):
        return model.file
    return None


def _input_number(batches: Iterable[Batch], number: int) -> Batch:
    """That one input, as a batch."""
    inputs = (single for batch in batches for single in split(batch, 1))
    return next(itertools.islice(inputs, number, None))


def require_free(folder: Path, overwrite: Overwrite) -> None:
    """Refuse, before any work, unless a case may be written there. Any tensors in the folder count as in the way."""
    _CASE_FOLDER.require_free(folder, (onnx_cases.MODEL, onnx_cases.TOLERANCES), overwrite)


def save(
    model: Model,
    result: Comparison,
    batches: Iterable[Batch],
    against: Path | None,
    folder: Path,
    overwrite: Overwrite,
) -> str | None:
    """Returns the name of the layer that was saved, if any. `batches` are those on which `result` was found."""
    first = result.first
    if first is None or first.kind != "layer" or first.element is None:
        cause = "no layer that can be seen differs in its values" if first else "nothing differs"
        warn(f"--reduce: {cause}, so nothing is saved.")
        return None
    model = with_reference(model)
    batch = _input_number(batches, first.element.index[0])
    expected = model.simulate(batch, layers=True)
    failed = next(check for check in result.checks if check.first)
    file = _failed_onnx_file(model, failed, against)
    if file is None:
        files = _case_from_graph(model, first.name, batch, expected)
    elif isinstance(file, QuantizedOnnxFile):
        files = _case_from_runtime(file, first.name, batch, expected)
    else:
        files = _case_from_file(file, first.name, batch, expected)
    _CASE_FOLDER.write(folder, files, overwrite)
    return first.name
