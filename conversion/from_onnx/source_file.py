"""`SourceFile`: the file that a conversion is given, as an ONNX graph that `module.py` can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from bittrue.files import PathLike
from bittrue.files.values import Array


@dataclass(frozen=True)
class Original:
    """The file itself, where the graph is only a translation of it. The translation is checked against this."""

    runtime: str  # that runs it, as messages name that
    # It takes names of the graph's tensors and a batch, and gives those of the tensors that the file has too.
    run: Callable[[Sequence[str], Sequence[Array]], dict[str, Array]]


@dataclass(frozen=True)
class SourceFile:
    path: PathLike
    proto: onnx.ModelProto  # of a recent opset, with its nodes in order and its functions inlined
    checksum: str  # of an ONNX file as it is stored, or of the translation of another file
    original: Original | None = None
    notes: Sequence[str] = ()  # for `rewrites`: how the graph departs from the file
    # It takes a batch, and gives a form that converts better and has the same results on that batch, or else None.
    simplified: Callable[[Sequence[Array]], "SourceFile | None"] | None = None
