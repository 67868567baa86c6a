"""A conversion's folder, opened again to train on from."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from bittrue.conversion import folder as files
from bittrue.conversion.max7800x.model_file import FACTORY
from bittrue.conversion.max7800x.scaling import weights
from bittrue.files import InputError, muted
from bittrue.files.outputs import Overwrite
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.importer import conversion_record
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.source import Source
from bittrue.layers.base import chip_layers
from bittrue.layers.capture import deploy
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.simulator.describe import describing
from bittrue.simulator.loading.objects import as_model
from bittrue.simulator.loading.sources import load_module, open_with_example
from bittrue.simulator.loading.trained_module import load_trained


def _have_same_integers(first: Graph, second: Graph) -> bool:
    for one, other in zip(first.nodes, second.nodes):
        if isinstance(one.op, ops.Weighted) and isinstance(other.op, ops.Weighted):
            is_equal = np.array_equal(one.op.weight, other.op.weight) and np.array_equal(
                one.op.offsets, other.op.offsets
            )
            if not is_equal or one.op.rescale != other.op.rescale:
                return False
    return first.outputs == second.outputs


def _unit(module: nn.Module, graph: Graph, tensor: str) -> int:
    """What 1 in training is in simulate mode. The layers that give one output are all wide or all not."""
    node = graph.by_name.get(tensor)
    if node is None:
        return 128
    if node.layer is None:
        return _unit(module, graph, node.inputs[0])
    return round(1 / chip_layers(module)[node.layer].training_unit)


def _unquantize(layer: QuantizationAwareModule) -> None:
    """Give the layer float weights from which its quantizer arrives at the same integers and the same shift."""
    limit = 2 ** (layer.bits - 1)
    exponent = -int(layer.output_shift + layer.activation_threshold)

    def real(integers: Tensor) -> Tensor:
        """A quarter step more is rounded away again. It keeps a weight off the edge between two shifts."""
        return (integers + integers.sign() / 4) / limit * 2.0**-exponent

    bias = None if layer.op.bias is None else real(layer.op.bias.detach() / limit)
    scaled = weights.ScaledWeights(real(layer.op.weight.detach()), bias, exponent, layer.bits)
    weight, bias, quantile = weights.for_training(scaled, layer.bits)
    layer.op.weight = nn.Parameter(weight)
    if bias is not None:
        layer.op.bias = nn.Parameter(bias)
    layer.assign(shift_quantile=quantile, adjust_output_shift=1)


def _candidate_layers(source: Source, float_checkpoint: Path, quantized: Model) -> Iterator[nn.Module]:
    """First with the stored float weights. A folder may lack those, or have been given other integers since."""
    if float_checkpoint.is_file():
        yield load_trained(source, float_checkpoint, quantized)
    module, _ = load_module(source, [quantized.input_shapes])
    for layer in chip_layers(module).values():
        layer.setting = replace(layer.setting, simulate=False)
        if isinstance(layer, QuantizationAwareModule) and layer.op is not None:
            _unquantize(layer)
    yield module


class ReopenedFolder:
    """`layers` is its model in quantization-aware mode."""

    def __init__(self, source: Source, example: Any) -> None:
        assert source.folder is not None
        folder = source.folder.path
        quantized = open_with_example(source, example)
        self.input_shapes = quantized.input_shapes
        self._example = tuple(np.zeros((1, *shape), np.int8) for shape in self.input_shapes)
        with muted():  # opening the folder has given the warnings
            candidates = _candidate_layers(source, folder / files.QAT_CHECKPOINT, quantized)
            fitting = (x for x in candidates if _have_same_integers(as_model(x, self._example).graph, quantized.graph))
            layers = next(fitting, None)
        if layers is None:
            raise InputError(
                f"{folder}: has no float weights from which its {files.CHECKPOINT} comes. Copy the checkpoint that was "
                f"quantized to {folder / files.QAT_CHECKPOINT}."
            )
        self.layers = layers
        if quantized.conversion is not None:
            conversion_record.attach(self.layers, quantized.conversion)
        graph = quantized.graph
        self.units = tuple(_unit(self.layers, graph, output.tensor) for output in graph.outputs)
        self._device = quantized.target.name
        self._contents = {path.name: path.read_bytes() for path in files.files_in(folder)}

    def _checkpoint(self, module: nn.Module, **extras: str) -> dict[str, Any]:
        state = {key: value.detach().cpu().clone() for key, value in module.state_dict().items()}
        return {"arch": FACTORY, "epoch": 0, "extras": {**extras, "device": self._device}, "state_dict": state}

    def write(self, layers: nn.Module, folder: Path, overwrite: Overwrite) -> None:
        """The folder's files with the weights of `layers`. Its description is planned and proven anew."""
        model = as_model(layers, self._example)
        quantized = self._checkpoint(deploy.quantized_copy(layers), clipping_method="MAX_BIT_SHIFT")
        contents = self._contents | {
            files.CHECKPOINT: unpickle.to_bytes(quantized),
            files.QAT_CHECKPOINT: unpickle.to_bytes(self._checkpoint(deploy.private_copy(layers))),
        }
        if files.DESCRIPTION in contents:
            planned, placement = describing.placed(model, shares_weights=False)
            text = describing.proven_text(model, planned, placement, quantized, self._example[0][0], "convert")
            contents[files.DESCRIPTION] = text.encode()
        files.FOLDER.write(folder, contents, overwrite, fine_tuned=(files.CHECKPOINT, files.QAT_CHECKPOINT))
