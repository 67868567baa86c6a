"""The first layer that differs, alone, as a test case for a bug report."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from bittrue.exporter.modes import MODES, Options
from bittrue.exporter.onnx.integer import writer
from bittrue.files import UnsupportedError, onnx_cases, onnx_metadata, warn
from bittrue.files.onnx_reading import cut
from bittrue.files.output_folders import FolderKind
from bittrue.files.outputs import Overwrite
from bittrue.files.values import Batch, split
from bittrue.graph import interpreter
from bittrue.graph.graph import Graph, Output
from bittrue.graph.model import Model, Run
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.engines.opening_files import open_file
from bittrue.simulator.reference import with_reference

_GRAPH_NAME = "reduced layer"
_TENSOR_FILES = r"test_data_set_\d+/(input|output)_\d+\.pb"


def _find_unrecorded(folder: Path) -> dict[str, bool]:
    """Any other test case's tensors, which must not stay beside this model. Nothing shows them to be unchanged."""
    names = [path.relative_to(folder).as_posix() for path in folder.glob(f"{onnx_cases.VECTOR_FOLDERS}/*.pb")]
    return {name: False for name in names if re.fullmatch(_TENSOR_FILES, name)}


_FOLDER = FolderKind("compare", rf"model\.onnx|data\.json|{_TENSOR_FILES}", _find_unrecorded)


def _cut(file: onnx.ModelProto, layer: str, batch: Batch, run: Run) -> dict[str, bytes]:
    """The file's own nodes for the layer, so that the case shows the file's fault, or the runtime's on it."""
    stored = onnx_metadata.stored_layers(file)
    known = {
        x.tensor: run.layers[name] * 2.0**x.exponent + x.offset for name, x in stored.items() if name in run.layers
    }
    known |= {port.name: x for port, x in zip(file.graph.input, batch)}
    output = stored[layer].tensor
    model = cut(file, [name for name in known if name != output], [output])
    model.graph.name = _GRAPH_NAME
    return onnx_cases.as_files(model, [known[port.name] for port in model.graph.input], [known[output]])


def _rebuild(graph: Graph, device: str, layer: str, batch: Batch, run: Run) -> dict[str, bytes]:
    nodes = tuple(node for node in graph.nodes if node.layer == layer)
    tensors: dict[str, NDArray[np.int64]] = interpreter.with_glue(graph, batch, run.layers)
    own = {node.name for node in nodes}
    inputs = {name: graph.values[name] for node in nodes for name in node.inputs if name not in own}
    if not all(value.is_byte or value.dtype == "float32" for value in inputs.values()):
        raise UnsupportedError(f"{layer}: takes values wider than 8 bits, so it cannot be saved alone.")
    alone = replace(graph, inputs=inputs, nodes=nodes, outputs=(Output(layer),))
    model = writer.build(alone, device)
    model.graph.name = _GRAPH_NAME
    return onnx_cases.as_files(model, [tensors[name] for name in inputs], [tensors[layer]])


def require_free(folder: Path, overwrite: Overwrite) -> None:
    """Checked before the layer is known. Tensors of an earlier case count as stale until then."""
    _FOLDER.require_free(folder, (onnx_cases.MODEL, onnx_cases.TOLERANCES), overwrite)


def save(
    model: Model,
    result: Comparison,
    batches: Iterable[Batch],
    against: Path | None,
    folder: Path,
    overwrite: Overwrite,
) -> str | None:
    """Returns the layer's name. It is cut from the ONNX file that differs; without one, it is exported afresh."""
    first, failed = result.first, next((check.name for check in result.checks if check.first), None)
    if first is None or first.kind != "layer" or first.element is None:
        cause = "no layer that can be seen differs in its values" if first else "nothing differs"
        warn(f"--reduce: {cause}, so nothing is saved.")
        return None
    captured, rows = with_reference(model), (row for batch in batches for row in split(batch, 1))
    batch = next(itertools.islice(rows, first.element.index[0], None))
    file = getattr(open_file(against, model), "model", None) if against else None
    file = onnx.load_from_string(MODES["full"].build(captured, Options())) if failed == "mode full" else file
    run = captured.simulate(batch, layers=True)
    files = (
        _rebuild(model.graph, model.target.name, first.name, batch, run)
        if file is None
        else _cut(file, first.name, batch, run)
    )
    _FOLDER.write(folder, files, overwrite)
    return first.name
