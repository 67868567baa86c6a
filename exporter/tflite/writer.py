"""A graph as a TFLite file, in one of two ways.

Layers that came from a TFLite file are written as that file defined them (`definitions.py`). The result is exact on the
build of tflite-micro that the model was read for, since it is the same network.

Any other graph is lowered to operators whose results are the same on every set of kernels (`lowering.py`). That is
possible for a graph that only shifts.
"""

from collections.abc import Mapping
from dataclasses import replace

from bittrue.exporter.tflite import definitions, lowering
from bittrue.files import InputError, UnsupportedError
from bittrue.files.tflite.model import metadata_entry
from bittrue.files.tflite.writer import write_network
from bittrue.graph.graph import Graph


def build(
    graph: Graph, device: str = "", *, channels_last: bool = False, left_out: str = "", entries: Mapping[str, str] = {}
) -> bytes:
    """`device` and `left_out` label the file, and `entries` are further metadata.

    `channels_last` leaves a lowered graph's inputs and outputs in the order that its layers use.
    """
    if any(definition.file_format == "onnx" for definition in graph.definitions.values()):
        raise UnsupportedError(
            "TFLite's kernels round differently from ONNX Runtime's, so no TFLite file is exact for this model.",
            "Use mode 'integer', or `bittrue convert` for a TFLite file that comes close.",
        )
    if not graph.definitions:
        network = lowering.to_network(graph, device, channels_last=channels_last, left_out=left_out)
    elif left_out:
        raise UnsupportedError(f"mode 'tflite' cannot write the host's {left_out}.", "Use the original file, or ONNX.")
    elif channels_last:
        raise InputError("channels_last is for the MAX7800x. A TFLite model keeps its own layout. Leave it out.")
    else:
        network = definitions.to_network(graph, device)
    metadata = network.metadata | {name: metadata_entry(text.encode()) for name, text in entries.items()}
    return write_network(replace(network, metadata=metadata))
