"""Which tensor of a float model each layer of a TFLite or ONNX model stands for.

Nothing records that for a file from another tool, so it is found from the values. A layer and a tensor are a pair if
each is the other's closest match, in any order of the tensor's axes.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bittrue.files.values import Array, Batch, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Layer
from bittrue.layers.trainable import exact
from bittrue.layers.trainable.forward import ForwardPass, Signal
from bittrue.precision.noise import decibels, energy

_MOST_ROUNDS = 8
_LARGEST_DISTANCE = 0.75  # between a layer and its partner. A layer that gives only zeros has about 1
_CLEARLY_CLOSER = 0.9
_MOST_PERMUTED_AXES = 4
_ROWS_THAT_SHOW_AN_ORDER = 8  # of a layer's weights
_LEAST_WEIGHT_DECIBELS = 3  # weights that are further apart than this are not the same ones


class Partner(NamedTuple):
    number: int  # of the float model's tensor
    shape: Shape  # of that tensor for one input, without the axes of size 1
    order: Shape  # in which the layer has those axes

    def in_layer_layout(self, x: Tensor) -> Tensor:
        """With one flat row for each input."""
        return x.reshape(len(x), *self.shape).permute(0, *(axis + 1 for axis in self.order)).reshape(len(x), -1)

    def in_float_layout(self, rows: Tensor, like: Tensor) -> Tensor:
        permuted = rows.reshape(len(rows), *(self.shape[axis] for axis in self.order))
        return permuted.permute(0, *(int(axis) + 1 for axis in np.argsort(self.order))).reshape(like.shape)


def real_rows(integers: Tensor, value: ops.Value) -> Tensor:
    """What a layer's values stand for, with one flat row for each input."""
    rows = integers.reshape(len(integers), -1).float()
    return rows if value.scale is None else (rows - value.zero_point) * value.scale


def _quantized(rows: Tensor, value: ops.Value) -> Tensor:
    reals = rows.reshape(len(rows), *value.shape).float()
    if value.scale is None:
        return reals
    return ((reals / value.scale).round() + value.zero_point).nan_to_num().clamp(value.low, value.high).long()


def layer_results(
    graph: Graph, batch: Batch, pairs: Mapping[str, Partner], tensors: Mapping[int, Tensor]
) -> dict[str, Tensor]:
    """Each layer's integers. A layer that has a partner hands on that tensor's values, quantized, and not its own."""
    forward = ForwardPass(graph, [Signal(exact.as_tensor(x, torch.device("cpu"))) for x in batch])
    results = {}
    for node in graph.nodes:
        forward.compute(node)
        if node.ends_layer:
            results[node.name] = forward.signals[node.name].exact
        if node.name in pairs:
            partner = pairs[node.name]
            forward.signals[node.name] = Signal(
                _quantized(partner.in_layer_layout(tensors[partner.number]), node.value)
            )
    return results


def _computes_reals(layer: Layer) -> bool:
    stands_for_reals = layer.value.scale is not None or layer.value.dtype == "float32"
    return stands_for_reals and not all(isinstance(node.op, ops.MOVES) for node in layer.body)


def _candidates(tensors: Mapping[int, Tensor], rows: int) -> Iterator[Partner]:
    """A tensor that only rearranges an earlier one is left out."""
    seen = set()
    for number, x in tensors.items():
        if x.shape[:1] != (rows,) or not (x.numel() and x.is_floating_point() and x.isfinite().all()):
            continue
        content = x.flatten().sort().values.numpy().tobytes()
        if hash(content) in seen:
            continue
        seen.add(hash(content))
        shape = tuple(size for size in x.shape[1:] if size > 1) or (1,)
        axes = tuple(range(len(shape)))
        orders = itertools.permutations(axes) if len(axes) <= _MOST_PERMUTED_AXES else [axes]
        yield from (Partner(number, shape, order) for order in orders)


def _distance(found: Tensor, expected: Tensor) -> float:
    """The energy of the difference, over that of the float tensor around its mean. Unrelated tensors have 1 or more."""
    variation = float((expected - expected.mean()).square().sum())
    return float((found - expected).square().sum()) / variation if variation else math.inf


def _closest(
    found: Tensor, candidates: Sequence[Partner], tensors: Mapping[int, Tensor]
) -> tuple[float, Partner | None]:
    distances = {
        partner: _distance(found, partner.in_layer_layout(tensors[partner.number]))
        for partner in candidates
        if math.prod(partner.shape) == found.shape[1]
    }
    best = min(distances, key=distances.__getitem__, default=None)
    return (math.inf if best is None else distances[best]), best


def _settle_claims(
    claims: Mapping[str, tuple[float, Partner | None]], before: Mapping[str, Partner]
) -> dict[str, Partner]:
    """A tensor goes to the layer that had it before, or else to the first, unless a later one is clearly closer.

    Otherwise a layer that only requantizes would take the place of the one that has done the work.
    """
    owners: dict[int, tuple[float, str, Partner]] = {}
    for name, (distance, partner) in claims.items():
        if partner is None or distance > _LARGEST_DISTANCE:
            continue
        rank = -1.0 if before.get(name) == partner else distance
        if partner.number not in owners or rank < _CLEARLY_CLOSER * owners[partner.number][0]:
            owners[partner.number] = rank, name, partner
    return {name: partner for _, name, partner in owners.values()}


def pair(graph: Graph, batch: Batch, tensors: Mapping[int, Tensor]) -> dict[str, Partner]:
    """By the name of the layer. `tensors` are the float model's for the same inputs.

    After a layer that loses much, the next ones resemble nothing. So each round feeds them from the pairs found so far.
    """
    layers = list(filter(_computes_reals, graph.layers))
    candidates = list(_candidates(tensors, len(batch[0])))
    pairs: dict[str, Partner] = {}
    for _ in range(_MOST_ROUNDS):
        results = layer_results(graph, batch, pairs, tensors)
        claims = {x.name: _closest(real_rows(results[x.name], x.value), candidates, tensors) for x in layers}
        found = _settle_claims(claims, pairs)
        if found == pairs:
            break
        pairs = found
    return pairs


def _arrangements(weight: Array, outputs: int) -> Iterator[Array]:
    """Views of a float layer's weights with the output channels first. A flatten may have reordered its inputs."""
    transposed = np.flip(weight.swapaxes(0, 1), tuple(range(2, weight.ndim)))
    for oriented in (weight, transposed):
        if len(oriented) == outputs:
            rows = oriented.reshape(outputs, -1)
            divisors = np.flatnonzero(rows.shape[1] % np.arange(1, rows.shape[1]) == 0) + 1
            yield from (rows.reshape(outputs, channels, -1).swapaxes(1, 2) for channels in divisors)


def _fitted_decibels(quantized: Array, original: Array) -> float:
    """Each output channel may have a gain of its own, as from batch normalization that was folded in."""
    quantized, original = (x.reshape(len(x), -1).astype(np.float64) for x in (quantized, original))
    gains = (quantized * original).sum(1) / np.maximum(np.square(original).sum(1), 1e-300)
    signal = original * gains[:, None]
    return decibels(energy(quantized - signal), energy(signal))


def weight_sqnr(layer: Layer, partner: Partner, float_weights: Mapping[int, Tensor]) -> float | None:
    """Against the last weights of that size that the float model used ahead of the partner. None if they differ."""
    weighted = [node.op for node in layer.body if isinstance(node.op, ops.Weighted)]
    if len(weighted) != 1:
        return None
    (op,) = weighted
    assert op.weight_scales is not None
    earlier = [x for number, x in float_weights.items() if number <= partner.number and x.numel() == op.weight.size]
    if not earlier or earlier[-1].ndim < 2:
        return None
    real = op.weight * np.reshape(op.weight_scales, (-1, *[1] * (op.weight.ndim - 1)))
    originals = _arrangements(earlier[-1].detach().numpy(), len(real))
    options = list(itertools.product((real, np.moveaxis(real, 1, -1)), originals))
    if not options:
        return None
    best = max(options, key=lambda both: _fitted_decibels(*(x[:_ROWS_THAT_SHOW_AN_ORDER] for x in both)))
    ratio = _fitted_decibels(*best)
    return ratio if ratio >= _LEAST_WEIGHT_DECIBELS else None
