"""New values and scales for some of a TFLite file's constants. All else stays as it is, known to bittrue or not."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from bittrue.files.tflite import schema
from bittrue.files.tflite.model import IDENTIFIER, Network, Tensor
from bittrue.files.tflite.reader import read_network
from bittrue.files.tflite.writer import AlignedBuffer


def _overwritten(content: bytes, constants: Sequence[Tensor]) -> bytes:
    """The reader's arrays are views of the file, so they can be written to."""
    patched = bytearray(content)
    tensors = read_network(cast(bytes, patched)).tensors
    for new in constants:
        old = tensors[new.number]
        assert old.data is not None
        old.data[:] = new.data
        old.scales[:] = new.scales
    return bytes(patched)


def _contents(network: Network, constants: Sequence[Tensor] = ()) -> list[bytes]:
    """All the values and scales that the file holds, with these constants in place of its own."""
    new = {tensor.number: tensor for tensor in constants}
    tensors = [new.get(tensor.number, tensor) for tensor in network.tensors]
    tensors += [tensor for subgraph in network.further_subgraphs for tensor in subgraph.tensors]
    arrays = [array for tensor in tensors for array in (tensor.data, tensor.scales.astype(np.float32))]
    return [array.tobytes() for array in (*arrays, *network.metadata.values()) if array is not None]


def _data_of(buffer: Any, content: bytes) -> bytes:
    if buffer.offset > 1:  # it lies behind the flatbuffer
        return content[buffer.offset : buffer.offset + buffer.size]
    return b"" if buffer.data is None else bytes(buffer.data)


def _repacked(content: bytes, constants: Sequence[Tensor]) -> bytes:
    """The constants get buffers of their own."""
    import flatbuffers  # it comes with LiteRT

    model = schema.generated().ModelT.InitFromPackedBuf(content)
    buffers = [_data_of(buffer, content) for buffer in model.buffers]
    tables = model.subgraphs[0].tensors
    abandoned = {tables[new.number].buffer for new in constants}
    numbers: dict[bytes, int] = {}
    for new in constants:
        assert new.data is not None
        table = tables[new.number]
        table.buffer = numbers.setdefault(new.data.tobytes(), len(buffers) + len(numbers))
        if len(new.scales):
            table.quantization.scale = new.scales.tolist()
    buffers += numbers

    abandoned -= {table.buffer for subgraph in model.subgraphs for table in subgraph.tensors or ()}
    abandoned -= {entry.buffer for entry in model.metadata or ()}
    model.buffers = [
        AlignedBuffer(data) if data and number not in abandoned else schema.generated().BufferT()
        for number, data in enumerate(buffers)
    ]
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


def with_constants(content: bytes, constants: Sequence[Tensor]) -> bytes:
    """Each constant replaces the first subgraph's tensor of its `number`, and has as many values and scales as that.

    They are written over the old bytes, unless those also serve a tensor that is now to differ.
    """
    patched = _overwritten(content, constants)
    if _contents(read_network(patched)) == _contents(read_network(content), constants):
        return patched
    return _repacked(content, constants)
