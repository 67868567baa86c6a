"""The weights that go with a description, in the form of a quantized checkpoint."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from bittrue.exporter.description.planned_layers import PlannedLayer
from bittrue.graph import ops
from bittrue.targets.max7800x import stored_weights


@dataclass(frozen=True)
class CheckpointWeights:
    """What a checkpoint holds for one layer."""

    weight: np.ndarray
    bias: np.ndarray | None
    bits: int
    output_shift: int


def checkpoint_weights(op: ops.Weighted) -> CheckpointWeights:
    weight = ops.swap_channels(op.weight, op.groups) if isinstance(op, ops.ConvTranspose) else op.weight
    bias = stored_weights.stored_bias(op) if op.offsets.any() else None
    return CheckpointWeights(weight, bias, op.weight_bits, _output_shift(op))


def _output_shift(op: ops.Weighted) -> int:
    """The generator adds a shift of its own for weights of fewer than 8 bits. A wide layer has no shift."""
    if op.rescale is None:
        return 0
    return op.rescale.total_shift - (8 - op.weight_bits)


def weight_owners(layers: Iterable[PlannedLayer]) -> dict[PlannedLayer, PlannedLayer]:
    """For each layer with weights, the first layer with the same weights, bias and shift.

    Only such an *owner* is in the checkpoint, and the others name it as their `weight_source`. An identity that the
    planner added always owns its weights.
    """
    first_with: dict[Hashable, PlannedLayer] = {}
    owners = {}
    for layer in layers:
        if layer.op is None:
            continue
        if layer.why_added:
            owners[layer] = layer
        else:
            parameters = (layer.weights_key, layer.op.offsets.tobytes(), _output_shift(layer.op))
            owners[layer] = first_with.setdefault(parameters, layer)
    return owners
