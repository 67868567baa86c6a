"""What a lowered TFLite file says about itself, as one JSON object in the metadata entry `bittrue`.

`lowering.py` writes these labels. With them, `compare` can feed the file and find each layer's result in it.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from bittrue.files.values import Shape

ENTRY = "bittrue"


@dataclass(frozen=True)
class LayerTensor:
    """Where the file holds a layer's result."""

    tensor: str
    shape: Shape  # as the graph has it
    order: Shape  # of those axes in the tensor, outermost first

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "LayerTensor":
        return cls(
            tensor=str(entry["tensor"]),
            shape=tuple(int(size) for size in entry["shape"]),
            order=tuple(int(axis) for axis in entry["order"]),
        )


@dataclass(frozen=True)
class Labels:
    device: str
    channels_last: tuple[str, ...]  # the inputs and outputs whose channel axis has moved to the end
    layers: Mapping[str, LayerTensor]
    left_out: str = ""  # the calls at the end of the model that the file leaves to the host

    def encode(self) -> bytes:
        constant_labels = {"mode": "tflite", "exactness": "exact", "input_range": "-128..127"}
        given_labels = {key: label for key, label in asdict(self).items() if label != ""}
        return json.dumps(constant_labels | given_labels, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Labels":
        labels = json.loads(content)
        layers = {name: LayerTensor.from_json(entry) for name, entry in labels["layers"].items()}
        return cls(
            device=str(labels["device"]),
            channels_last=tuple(str(name) for name in labels["channels_last"]),
            layers=layers,
            left_out=str(labels.get("left_out", "")),
        )
