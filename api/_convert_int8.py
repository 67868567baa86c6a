"""Conversion for tflite-micro: the file is written, read back as any other, and measured on the simulator."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.exporter.tflite import flatbuffer
from bittrue.exporter.tflite.from_float import Writer
from bittrue.exporter.tflite.int8_builder import grid_of
from bittrue.files import InputError, PathLike, listing, warn, write_folder
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Output
from bittrue.importer.convert import assembly
from bittrue.importer.convert.encoding import Decoding, Encoding
from bittrue.importer.convert.float_graph import Network
from bittrue.importer.convert.reading.transposes import inverse
from bittrue.importer.convert.result import Conversion
from bittrue.importer.convert.scaling import statistics
from bittrue.importer.convert.scaling.calibration import Samples
from bittrue.importer.convert.standard import scales
from bittrue.importer.tflite.flatbuffer import read_network
from bittrue.layers.capture.graph_module import Call, glue_call
from bittrue.layers.capture.tracing import tensors_in
from bittrue.precision.noise import decibels, relative_noise
from bittrue.simulator.analysis.coding import ENTRY
from bittrue.simulator.engines import exported
from bittrue.simulator.engines.registry import open_engine

MODEL = "model.tflite"
_POOR = 15  # dB


@dataclass(frozen=True)
class Int8Conversion(Conversion):
    """Its `model` is a standard int8 model, as `bittrue.load` gives one."""

    _content: bytes = field(default=b"", repr=False)

    def predict(self, *inputs: Any) -> list[Tensor]:
        """`encode`, the simulator and `decode` in one. There are no gradients."""
        outputs = open_engine(self.model).run([x.numpy() for x in tensors_in(self.encode(*inputs))]).outputs
        return self.decode([torch.from_numpy(y) for y in outputs])

    def save(self, folder: PathLike, example: Any = None) -> list[Path]:
        require_free(Path(folder))
        write_folder(folder, {MODEL: self._content})
        return [Path(folder) / MODEL]


def require_free(folder: Path, named: Sequence[Path] = ()) -> None:
    if (folder / MODEL).resolve() in [path.resolve() for path in named]:
        raise InputError(f"{folder / MODEL}: is named in this command, and would be overwritten. Choose another name.")
    if (path := folder / MODEL).exists() and not (path.is_file() and ENTRY.encode() in path.read_bytes()):
        raise InputError(f"{path}: is no earlier conversion's, and would be overwritten. Write to another folder.")


def _permutation(order: Shape) -> tuple[Call, ...]:
    return (glue_call(ops.Transpose(order), ()),) if order != tuple(sorted(order)) else ()


def _measured(result: Int8Conversion, writer: Writer, probe: Samples) -> Int8Conversion:
    network, graph = writer.network, result.model.graph
    written = zip(writer.builder.operators, read_network(result._content).operators, strict=True)
    tensors = {op.output: read.layers[0] for op, read in written}
    shown = [Output(tensors[layer.result.tensor]) for layer in writer.layers]
    model = type(result.model).of(replace(graph, outputs=tuple(shown)))
    stored = open_engine(model).run([x.numpy() for x in tensors_in(result.encode(probe))]).outputs
    layers = {layer.end: (layer, y) for layer, y in zip(writer.layers, stored)}
    noise, types, taken = {}, {}, set[str]()
    for node, _, exact in network.walk(probe):
        if node in layers:
            layer, y = layers[node]
            scale, zero = grid_of(layer.result.tensor)
            real = (y.reshape(len(y), -1)[:, layer.result.places].astype(np.float32) - zero) * scale
            name = assembly.identifier(layer.node.name, taken)
            noise[name], types[name] = decibels(relative_noise(exact, torch.from_numpy(real))), layer.kind
    outputs = replace(result, outputs=tuple(replace(y, host=()) for y in result.outputs)).predict(probe)
    snr = [decibels(relative_noise(*pair)) for pair in zip(network.run(probe), outputs)]
    return replace(result, noise=noise, types=types, snr=snr)


def _warn_if_poor(result: Int8Conversion, network: Network) -> None:
    poor = [name for name, ratio in result.noise.items() if ratio < _POOR]
    for index, (y, ratio) in enumerate(zip(network.outputs, result.snr)):
        if ratio >= _POOR:
            continue
        if "SOFTMAX" in getattr(y.node, "kind", "") and len(poor) <= 1:
            cause = "int8 fixes the steps of a softmax. Leave it out of the model, and apply it on the host."
        elif poor[:1] == list(result.noise)[:1]:
            cause = (
                f"the first layer, {poor[0]}, is that poor already. An int8 input has one scale: if its channels "
                "differ in range, normalize them on the host, and convert the model without that step."
            )
        else:
            cause = "noise grows from layer to layer. Check the accuracy. Train on, or convert a QAT model's QDQ file."
        warn(f"output {index} is only within {ratio:.0f} dB of the float model's: {cause}")


def convert(network: Network, samples: Samples | None) -> Int8Conversion:
    """Without samples, the scales are those of a QDQ file."""
    inputs = scales.noise_for(network) if samples is None else samples
    probe, chosen = statistics.probe(network, inputs), scales.Scales(network, inputs, samples is not None)
    writer = Writer(network, chosen, scales.correct_biases(network, probe) if samples else {})
    if samples is None and chosen.calibrated:
        warn(
            f"{listing(dict.fromkeys(x.origin for x in chosen.calibrated), 4)}: the file gives its result no scale, so "
            "that is estimated on noise. Add --calibration X.npy, some real inputs."
        )
    for op in (op for op in writer.builder.operators if op.kind == "TRANSPOSE"):
        network.note(op.output.name.rpartition("/")[0], "it needs its values in another order, which costs a TRANSPOSE")
    orders = {"inputs": [order for _, order in writer.inputs], "outputs": [order for _, order in writer.outputs]}
    host = {"host": [[call.function.partition(".")[2] for call in y.host] for y in network.outputs]}
    first, last = ([tensor for tensor, _ in side] for side in (writer.inputs, writer.outputs))
    content = flatbuffer.serialize(writer.builder, first, last, {ENTRY: json.dumps(orders | host).encode()})
    encodings, decodings = [], []
    for x, (tensor, order) in zip(network.inputs, writer.inputs):
        scale, zero = grid_of(tensor)
        encodings.append(Encoding(x.shape, scale, -zero * scale + 0.0, layout=_permutation(order)))
    for y, (tensor, order) in zip(network.outputs, writer.outputs):
        layout = _permutation(inverse(order)) if order else (glue_call(ops.Reshape(()), ()),)
        decodings.append(Decoding(grid_of(tensor).scale, 1, y.host, tensor.zero, layout))
    model = exported.standard_model(content, MODEL)
    result = Int8Conversion(
        model, network.target.name, tuple(encodings), tuple(decodings), network.rewrites, _content=content
    )
    result = _measured(result, writer, probe)
    _warn_if_poor(result, network)
    return result
