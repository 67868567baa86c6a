"""The weights and biases that a file stores, and how real numbers are rounded to them.

The integers and scales depend only on the real weights and on the file as it was opened, and never on the course of
training. So equal parameters give an equal file, in any process and on any device.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Array, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model

# A scale grows in steps of 4.4%. If it followed the largest weight, all the others would be rounded anew at each step.
_STEPS_PER_DOUBLING = 16
_SMALLEST_SCALE = 2.0**-60  # from which a scale of zero grows
_LARGEST_SCALE = 1e20
_CANDIDATES = 2**13  # so many float32 numbers in a row span a thousandth of their value at most
_NARROW_SIDE = 1 / 8  # weights saturate on a side of their zero point that has a smaller share of the range than this


class Rounded(NamedTuple):
    """What a file holds for one constant."""

    integers: Array  # int64, with the zero point taken off
    scales: Array  # float32, in a shape that broadcasts against the integers


@dataclass(frozen=True, eq=False)
class Stored:
    """A constant of the file that training may change. It has the file's own layout."""

    layer: str  # the first that reads it
    role: str  # such as "weight" or "bias"
    original: Rounded
    low: Array | int  # the limits of the integers
    high: Array | int
    can_grow: bool = True  # whether its scales may change. If not, it saturates
    # The scales that a kernel multiplies its one scale by, if builds differ in the precision of that product.
    factors: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.role}"

    def real_values(self) -> Array:
        return self.original.integers * self.original.scales.astype(np.float64)


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredBias(Stored):
    """Its scales are those of the accumulators, and so follow those of its weights. They have its own shape."""

    weights: Stored
    scale_indices: Array  # for each value, which of the weights' scales it goes with


@dataclass(frozen=True, eq=False)
class Use:
    """A field of one of the graph's operations, whose values come from stored constants."""

    layer: str
    kind: type[ops.Op]
    ordinal: int  # which of the layer's operations of that kind it is, as an index into a list
    field: str  # "weight", "bias" or "values"
    sources: tuple[Stored, ...]
    positions: Array  # in the field's shape. They count through the sources, flattened and joined

    def node_names(self, graph: Graph) -> list[str]:
        """An unrolled layer has one operation in many nodes."""
        (body,) = (layer.body for layer in graph.layers if layer.name == self.layer)
        of_kind = [node for node in body if isinstance(node.op, self.kind)]
        op = list(dict.fromkeys(node.op for node in of_kind))[self.ordinal]
        return [node.name for node in of_kind if node.op is op]


class WeightFile:
    """A model's file, with the constants that can be trained. It never changes. There is a subclass for each format."""

    original: Model
    source: Path | None  # the file that it was read from, if there is one
    constants: Sequence[Stored]
    uses: Sequence[Use]
    batch_size = 1  # that the file's float operators are written for

    def require_encoded(self, inputs: tuple[Any, ...]) -> None:
        """Refuse the float model's data, if the file is a conversion's."""

    def model_to_train(self, changed: Mapping[Stored, Rounded]) -> Model:
        """What the importer makes of the file with these constants. It need not have the file attached."""
        raise NotImplementedError

    def model(self, changed: Mapping[Stored, Rounded]) -> Model:
        """What `bittrue.load` gives for the file with these constants."""
        raise NotImplementedError

    def content_for(self, path: Path, changed: Mapping[Stored, Rounded]) -> bytes:
        """What is to be saved at this path. A path that does not suit the format is refused."""
        raise NotImplementedError

    def is_alike(self, path: Path) -> bool:
        """Whether that file differs from this one only in what training can change. It may raise for another format."""
        raise NotImplementedError


def _precise(constant: Stored, parameter: Array) -> Array:
    """In float64. float32 does not hold every bias, so a value that has not moved stands for the file's own."""
    if not np.isfinite(parameter).all():
        raise InputError(
            f"{constant.name}: holds NaN or infinity, so training has diverged. Go back to an earlier state_dict, "
            "and lower the learning rate."
        )
    original = constant.real_values()
    return np.where(parameter == original.astype(np.float32), original, parameter)


def _needed_scales(constant: Stored, real: Array) -> Array:
    """For each value, the scale that just holds it. That is 0 where the constant's present scale rounds it in range."""
    low, high = np.asarray(constant.low), np.asarray(constant.high)
    limits = np.where(real < 0, -low, high)
    magnitudes = np.abs(real)
    outgrows = magnitudes > (limits + 0.5) * constant.original.scales.astype(np.float64)
    return np.where(outgrows & (limits >= _NARROW_SIDE * (high - low)), magnitudes / np.maximum(limits, 1), 0.0)


def _with_exact_products(scale: np.float32, factors: Sequence[float]) -> np.float32:
    """A scale just above this one whose products float32 holds best, so that all builds form the same multiplier."""
    candidates = (np.array(scale).view(np.int32) + np.arange(_CANDIDATES, dtype=np.int32)).view(np.float32)
    products = np.outer(factors, candidates.astype(np.float64))
    errors = np.abs(products.astype(np.float32) / products - 1).max(0)
    return np.float32(candidates[errors.argmin()])


def _scales_for(weights: Stored, biases: Sequence[StoredBias], reals: Mapping[Stored, Array]) -> Array:
    """The file's own scales, but for those at which the weights or their biases no longer fit."""
    scales = weights.original.scales
    if not weights.can_grow:
        return scales
    shared_axes = tuple(axis for axis, size in enumerate(scales.shape) if size == 1)
    needed = _needed_scales(weights, reals[weights]).max(shared_axes).reshape(-1)
    present = np.maximum(scales.astype(np.float64).ravel(), _SMALLEST_SCALE)
    for bias in biases:
        growth = _needed_scales(bias, reals[bias]) / np.maximum(bias.original.scales, _SMALLEST_SCALE)
        np.maximum.at(needed, bias.scale_indices, growth * present[bias.scale_indices])
    if not needed.any():
        return scales
    if needed.max() > _LARGEST_SCALE:
        raise InputError(
            f"{weights.name}: has grown past any scale, so training has diverged. Lower the learning rate."
        )

    steps = np.ceil(_STEPS_PER_DOUBLING * np.log2(np.maximum(needed / present, 1)))
    grown = (present * 2 ** (steps / _STEPS_PER_DOUBLING)).astype(np.float32)
    if weights.factors and len(grown) == 1:
        grown[0] = _with_exact_products(grown[0], weights.factors)
    return np.where(needed > 0, grown, scales.ravel()).reshape(scales.shape)


def _bias_scales(bias: StoredBias, weight_scales: Array) -> Array:
    before = np.maximum(bias.weights.original.scales.astype(np.float64), _SMALLEST_SCALE)
    growth = (np.maximum(weight_scales, _SMALLEST_SCALE) / before).ravel()[bias.scale_indices]
    return (bias.original.scales * growth).astype(np.float32)


def _rounded(constant: Stored, real: Array, scales: Array) -> Rounded:
    """Where a scale is zero, any integer stands for the same, and the file's own is kept."""
    steps = np.divide(real, scales, out=constant.original.integers.astype(np.float64), where=scales > 0)
    return Rounded(np.rint(steps).clip(constant.low, constant.high).astype(np.int64), scales)


def round_all(parameters: Mapping[Stored, Array]) -> dict[Stored, Rounded]:
    """The constants that these real values change, with their new integers and scales."""
    reals = {constant: _precise(constant, parameter) for constant, parameter in parameters.items()}
    biases: dict[Stored, list[StoredBias]] = {x: [] for x in reals if not isinstance(x, StoredBias)}
    for constant in reals:
        if isinstance(constant, StoredBias):
            biases[constant.weights].append(constant)

    rounded = {}
    for weights, own_biases in biases.items():
        scales = _scales_for(weights, own_biases, reals)
        rounded[weights] = _rounded(weights, reals[weights], scales)
        for bias in own_biases:
            rounded[bias] = _rounded(bias, reals[bias], _bias_scales(bias, scales))
    return {constant: new for constant, new in rounded.items() if not all(map(np.array_equal, new, constant.original))}


def bias_for(
    weights: Stored, layer: str, role: str, integers: Array, bits: int, input_scale: float, scale_indices: Array
) -> StoredBias:
    """It leaves half the range of its bits to the products, unless the file has a larger value already."""
    weight_scales = np.maximum(weights.original.scales.ravel()[scale_indices], np.float32(_SMALLEST_SCALE))
    original = Rounded(integers.astype(np.int64), np.float32(input_scale) * weight_scales)
    high = np.maximum(np.abs(original.integers), 2 ** (bits - 2))
    return StoredBias(layer, role, original, -high, high, weights=weights, scale_indices=scale_indices)


def numbered(shape: Shape) -> Array:
    """The position of each value in a flattened constant of this shape."""
    return np.arange(math.prod(shape)).reshape(shape)


def is_a_plain_sum(weights: Array, outputs: int) -> bool:
    """Equal weights make a sum or a mean, such as the portable form of MEAN or that within a normalization.

    There is nothing to learn. A single factor for each channel is a gain, though, and may well start from equal values.
    """
    has_several_terms = weights.size > outputs
    return bool(weights.any() and (weights == (weights.flat[0] if has_several_terms else 1)).all())
