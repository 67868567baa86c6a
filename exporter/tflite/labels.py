"""What an exported TFLite file says about itself: one JSON object in the metadata entry `bittrue`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from bittrue.files.values import Shape


@dataclass(frozen=True)
class StoredLayer:
    """The tensor holds the layer's integers, which have this shape, with their axes in this order."""

    tensor: str
    shape: Shape
    order: Shape


@dataclass(frozen=True)
class Labels:
    device: str
    channels_last: tuple[str, ...]  # the inputs and outputs whose first axis after the batch's has moved to the end
    layers: Mapping[str, StoredLayer]
    left_out: str = ""  # the host's calls that the file stops before

    def encode(self) -> bytes:
        fixed = {"mode": "tflite", "exactness": "exact", "input_range": "-128..127"}
        own = {key: x for key, x in asdict(self).items() if x != ""}
        return json.dumps({**fixed, **own}, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Labels":
        found = json.loads(content)
        layers = {
            name: StoredLayer(str(x["tensor"]), tuple(map(int, x["shape"])), tuple(map(int, x["order"])))
            for name, x in found["layers"].items()
        }
        return cls(
            str(found["device"]), tuple(map(str, found["channels_last"])), layers, str(found.get("left_out", ""))
        )
