"""What an exported ONNX file says about itself."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal

import onnx

OPSET, IR_VERSION = 17, 8
VERSION = 2  # of these labels. Version 1 has no number, and its `tflite-micro` is today's `tflite-micro-2026-10`

TYPED_INPUT_RANGE = "that of each input's type"
Exactness = Literal["exact", "inexact", "unproven"]


@dataclass(frozen=True)
class StoredLayer:
    """The tensor holds the layer's integers times 2**exponent, plus `offset`."""

    tensor: str
    offset: int = 0
    exponent: int = 0


def tensor_name(layer: str) -> str:
    """A layer's tensor has the layer's name, unless the file's inputs and outputs could have that."""
    return f"{layer}/result" if layer.rstrip("0123456789") in ("input", "output") and layer[-1].isdigit() else layer


def stamp(
    model: onnx.ModelProto,
    device: str,
    mode: str,
    exactness: Exactness,
    layers: Mapping[str, StoredLayer],
    typed_inputs: bool = False,
) -> None:
    """With `typed_inputs`, each input has the range of its own type. Otherwise it holds int8 values in any type."""
    model.producer_name, model.producer_version, model.ir_version = "bittrue", "", IR_VERSION
    properties = {
        "version": str(VERSION),
        "device": device,
        "mode": mode,
        "exactness": exactness,
        "input_range": TYPED_INPUT_RANGE if typed_inputs else "-128..127",
        "layers": json.dumps({name: asdict(layer) for name, layer in layers.items()}, separators=(",", ":")),
    }
    onnx.helper.set_model_props(model, {f"bittrue.{key}": value for key, value in properties.items()})


def note_left_out(model: onnx.ModelProto, calls: str) -> None:
    if calls:
        model.metadata_props.add(key="bittrue.left_out", value=calls)


def properties(model: onnx.ModelProto) -> dict[str, str]:
    entries = (x for x in model.metadata_props if x.key.startswith("bittrue."))
    return {entry.key.removeprefix("bittrue."): entry.value for entry in entries}


def stored_layers(model: onnx.ModelProto) -> dict[str, StoredLayer]:
    """The layers that the metadata lists and the graph still has."""
    present = {name for node in model.graph.node for name in node.output}
    listed = json.loads(properties(model).get("layers", "{}"))
    layers = {name: StoredLayer(x["tensor"], int(x["offset"]), int(x["exponent"])) for name, x in listed.items()}
    return {name: layer for name, layer in layers.items() if layer.tensor in present and abs(layer.exponent) <= 64}
