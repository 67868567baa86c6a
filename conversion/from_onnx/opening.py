"""From the path of an ONNX file to its `SourceFile`."""

import functools
from collections.abc import Sequence

import onnx
import onnx.inliner

from bittrue.conversion.from_onnx import old_opsets, reference
from bittrue.conversion.from_onnx.source_file import Original, SourceFile
from bittrue.files import InputError, PathLike, onnx_metadata, place, reading
from bittrue.files.onnx_reading import read_onnx, with_nodes_in_order
from bittrue.files.values import Array
from bittrue.graph import in_onnx
from bittrue.importer.onnx.quantized.refusals import refuse_qonnx


def _run_original(
    file: onnx.ModelProto, path: PathLike, names: Sequence[str], batch: Sequence[Array]
) -> dict[str, Array]:
    own_tensors = {name for node in file.graph.node for name in node.output}
    return reference.run(file, path, [name for name in names if name in own_tensors], batch)


def open_onnx(path: PathLike) -> SourceFile:
    stored = read_onnx(path)
    with reading(path, "an ONNX model"), place(path):
        if onnx_metadata.properties(stored):
            raise InputError("is bittrue's export of an integer model. The other commands take it as it is.")
        refuse_qonnx(stored.graph.node)
        checksum = in_onnx.checksum(stored)
        file = with_nodes_in_order(onnx.inliner.inline_local_functions(stored) if stored.functions else stored)
        if old_opsets.opset_of(file) >= old_opsets.FIRST_OPSET_READ:
            return SourceFile(path, file, checksum)
        original = Original("ONNX Runtime", functools.partial(_run_original, file, path))
        return SourceFile(path, old_opsets.raised(file), checksum, original)
