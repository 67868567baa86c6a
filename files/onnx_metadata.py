"""What an exported ONNX file says about itself, in metadata entries whose keys start with `bittrue.`.

These *labels* give the device, the export mode, whether the file is exact, the range of its inputs, and the tensor that
holds each layer's result. With them, `compare` can look inside the file. `graph/in_onnx.py` adds the graph itself.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np
import onnx

from bittrue.files.values import Array, Arrays, check_size

OPSET = 17
IR_VERSION = 8
VERSION = 2  # of these labels. Version 1 has no number, and its `tflite-micro` is today's `tflite-micro-2026-10`

TYPED_INPUT_RANGE = "that of each input's type"
Exactness = Literal["exact", "inexact", "unproven"]

_PREFIX = "bittrue."
_LARGEST_EXPONENT = 64  # no export has a larger one, so such a label is not believed


@dataclass(frozen=True)
class StoredLayer:
    """Where the file holds a layer's result: the tensor has its integers times 2**exponent, plus `offset`."""

    tensor: str
    offset: int = 0
    exponent: int = 0


def tensor_name(layer: str) -> str:
    """A layer's tensor has the layer's name, unless an input or an output of the file could have that name too."""
    is_port_name = re.fullmatch("(input|output)[0-9]+", layer)
    return f"{layer}/result" if is_port_name else layer


def stamp(
    model: onnx.ModelProto,
    device: str,
    mode: str,
    exactness: Exactness,
    layers: Mapping[str, StoredLayer],
    typed_inputs: bool = False,
) -> None:
    """Replace the model's metadata with these labels, and name bittrue as its producer.

    With `typed_inputs`, each input has the range of its own type. Otherwise it holds int8 values in any type.
    """
    model.producer_name = "bittrue"
    model.producer_version = ""  # so that an upgrade alone changes no file
    model.ir_version = IR_VERSION
    labels = {
        "version": str(VERSION),
        "device": device,
        "mode": mode,
        "exactness": exactness,
        "input_range": TYPED_INPUT_RANGE if typed_inputs else "-128..127",
        "layers": json.dumps({name: asdict(layer) for name, layer in layers.items()}, separators=(",", ":")),
    }
    onnx.helper.set_model_props(model, {_PREFIX + key: text for key, text in labels.items()})


def set_label(model: onnx.ModelProto, key: str, text: str) -> None:
    """Change one of the labels that `stamp` wrote."""
    (entry,) = (entry for entry in model.metadata_props if entry.key == _PREFIX + key)
    entry.value = text


def note_left_out(model: onnx.ModelProto, calls: str) -> None:
    """Record the calls at the end of the model that the file leaves to the host, if there are any."""
    if calls:
        model.metadata_props.add(key=_PREFIX + "left_out", value=calls)


def note_states(model: onnx.ModelProto, initial_values: Sequence[Array]) -> None:
    """Record that the file's last inputs and outputs are states, and what each holds at the start of a sequence."""
    count = len(initial_values)
    entries = []
    for taken, returned, values in zip(model.graph.input[-count:], model.graph.output[-count:], initial_values):
        is_uniform = (values == values.flat[0]).all()
        initial = values.flat[0].item() if is_uniform else values.ravel().tolist()
        entries.append({"input": taken.name, "output": returned.name, "initial": initial})
    model.metadata_props.add(key=_PREFIX + "states", value=json.dumps(entries, separators=(",", ":")))


def own_ports(model: onnx.ModelProto) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    """The file's inputs and its outputs, without those for states."""
    count = len(json.loads(properties(model).get("states", "[]")))
    inputs, outputs = list(model.graph.input), list(model.graph.output)
    return inputs[: len(inputs) - count], outputs[: len(outputs) - count]


def initial_states(model: onnx.ModelProto) -> Arrays:
    """What `note_states` recorded, each as a batch of one. Empty for a file without ports for states."""
    entries = json.loads(properties(model).get("states", "[]"))
    taken = [port.name for port in model.graph.input]
    returned = [port.name for port in model.graph.output]
    states = []
    for place, entry in enumerate(entries, -len(entries)):
        if (taken[place], returned[place]) != (entry["input"], entry["output"]):
            raise ValueError("its states are no longer its last inputs and outputs")
        tensor_type = model.graph.input[place].type.tensor_type
        shape = (1, *(axis.dim_value for axis in tensor_type.shape.dim[1:]))
        check_size(shape)
        initial = np.array(entry["initial"], onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
        states.append(initial.reshape(shape) if initial.ndim else np.full(shape, initial))
    return states


def properties(model: onnx.ModelProto) -> dict[str, str]:
    """The file's labels, by their keys without the prefix. Another tool's file has none."""
    own_entries = [entry for entry in model.metadata_props if entry.key.startswith(_PREFIX)]
    return {entry.key.removeprefix(_PREFIX): entry.value for entry in own_entries}


def stored_layers(model: onnx.ModelProto) -> dict[str, StoredLayer]:
    """The layers that the labels list, and whose tensors the graph still has. Another tool may have edited it."""
    computed_tensors = {name for node in model.graph.node for name in node.output}
    layers = {}
    for name, entry in json.loads(properties(model).get("layers", "{}")).items():
        layer = StoredLayer(entry["tensor"], offset=int(entry["offset"]), exponent=int(entry["exponent"]))
        if layer.tensor in computed_tensors and abs(layer.exponent) <= _LARGEST_EXPONENT:
            layers[name] = layer
    return layers
