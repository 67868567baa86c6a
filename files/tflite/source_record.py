"""What a converted TFLite file remembers of the quantized ONNX file that it came from: which layers are the same."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from bittrue.files.tflite.metadata import SOURCE_ENTRY
from bittrue.files.tflite.model import Network
from bittrue.files.values import Shape

_CHECKSUM_DIGITS = 16  # the record is part of the firmware, so it is kept short


class PairedLayer(NamedTuple):
    tensor: str  # that holds the result in the source
    layer: str  # that gives it in the converted file
    order: Shape  # in which that layer stores the tensor's axes, without the batch axis


@dataclass(frozen=True)
class SourceRecord:
    checksum: str  # of the source
    layers: list[PairedLayer]
    outputs: list[str | None]  # for each output, the source's tensor whose values it has, if that is a quantized one

    def is_of(self, checksum: str) -> bool:
        return checksum[:_CHECKSUM_DIGITS] == self.checksum[:_CHECKSUM_DIGITS]

    def encode(self) -> bytes:
        fields = {"checksum": self.checksum[:_CHECKSUM_DIGITS], "layers": self.layers, "outputs": self.outputs}
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def found_in(cls, network: Network) -> "SourceRecord | None":
        if SOURCE_ENTRY not in network.metadata:
            return None
        fields = json.loads(network.metadata[SOURCE_ENTRY].tobytes())
        layers = [PairedLayer(str(tensor), str(layer), tuple(order)) for tensor, layer, order in fields["layers"]]
        return cls(str(fields["checksum"]), layers, list(fields["outputs"]))
