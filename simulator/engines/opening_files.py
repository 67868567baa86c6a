"""Open an ONNX or TFLite file as a runner, to be run in place of a model."""

from collections.abc import Iterator
from pathlib import Path

import onnx

from bittrue.files import BittrueError, PathLike, existing, reading
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.tflite.model import IDENTIFIER
from bittrue.graph.graph import Graph
from bittrue.graph.model import Interface, Model, Runner
from bittrue.importer.onnx.quantized.reading import read_quantized
from bittrue.importer.source import names_tflite, tflite_content
from bittrue.importer.tflite.standard_int8 import read_standard_int8
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.litert.isolated_session import IsolatedSession
from bittrue.simulator.engines.litert.session import KERNELS
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.engines.litert.tflite_file import TFLiteFile
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile
from bittrue.simulator.engines.registry import open_engine


def _is_tflite(content: bytes) -> bool:
    """The first eight bytes are enough."""
    return content[4:8] == IDENTIFIER


def is_tflite_file(path: PathLike) -> bool:
    """By its content or by its name, so that a damaged one is reported as TFLite too."""
    if names_tflite(path):
        return True
    file = existing(path, "ONNX file")
    with reading(file, "a model"), file.open("rb") as stream:
        return _is_tflite(stream.read(8))


def _open_beside_graph(path: Path, interface: Interface, graph: Graph) -> OnnxFile:
    """Another tool's quantized file shows its layers too, if the importer takes it. Any other can still be run."""
    plain = OnnxFile(read_onnx(path), str(path), interface)
    if plain.is_own_export:
        return plain
    try:
        exact = read_quantized(plain.model, path, [interface.input_shapes]).model
    except BittrueError:
        return plain
    return QuantizedOnnxFile(plain.model, str(path), interface, exact, graph)


def open_file(path: PathLike, interface: Interface | None, graph: Graph | None = None) -> FileRunner:
    """`graph` is that of the model with this interface, if it has one."""
    file = Path(path)
    if not is_tflite_file(file):
        is_from_onnx = graph is not None and any(x.file_format == "onnx" for x in graph.definitions.values())
        if interface is not None and graph is not None and is_from_onnx:
            return _open_beside_graph(file, interface, graph)
        return OnnxFile(read_onnx(file), str(file), interface)
    with reading(file, "a model"):
        content = tflite_content(file)
        if interface and interface.input_types:
            return StandardFile(content, str(file), interface)
        return TFLiteFile(content, str(file), interface, session=IsolatedSession)


def every_way(content: bytes, name: str, interface: Interface) -> Iterator[Runner]:
    """Runners for a fresh export: first as its runtime runs it by default, then in each other way that it has."""
    if not _is_tflite(content):
        exported = onnx.load_from_string(content)
        yield OnnxFile(exported, name, interface)
        yield OnnxFile(exported, f"{name}, unoptimized", interface, optimize=False)
        return
    read_back = read_standard_int8(content, name)
    if read_back is None:
        for kernels in KERNELS:
            yield TFLiteFile(content, f"{name}, on {kernels} kernels", interface, kernels)
        return
    # No desktop runtime computes a standard int8 file as its device does, so one of our engines runs it.
    is_sequence = isinstance(interface, Model) and interface.is_sequence
    engine = open_engine(read_back.with_sequence(is_sequence))
    engine.name = f"{name}, read back"
    yield engine
