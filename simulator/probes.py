"""Inputs that need no data set: extremes and seeded noise."""

from collections.abc import Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Batch, Shape
from bittrue.graph.int8_ops import Quantize
from bittrue.graph.model import Model


def extremes(shapes: Sequence[Shape]) -> Batch:
    """All lowest, all highest, all zero, and the two limits in a chequerboard."""

    def stack(shape: Shape) -> np.ndarray:
        odd = sum(np.indices(shape, sparse=True)) % 2
        levels = [np.full(shape, level) for level in (LOWEST, HIGHEST, 0)]
        return np.array([*levels, np.where(odd, HIGHEST, LOWEST)], np.int8)

    return tuple(map(stack, shapes))


def uniform(shapes: Sequence[Shape], count: int, seed: int = 0) -> Batch:
    generator = np.random.default_rng(seed)
    return tuple(generator.integers(LOWEST, HIGHEST + 1, (count, *shape), np.int8) for shape in shapes)


def join(*batches: Batch) -> Batch:
    return tuple(np.concatenate(parts) for parts in zip(*batches))


def noise(shapes: Sequence[Shape]) -> Batch:
    """Uniform, at the limits, and faint enough not to saturate."""
    batch = uniform(shapes, 5)
    for x in batch:
        x[3], x[4] = np.where(x[3] < 0, LOWEST, HIGHEST), x[4] >> 4
    return batch


def varied(shapes: Sequence[Shape], count: int) -> Batch:
    """Noise of many strengths, levels and grains."""
    generator = np.random.default_rng(2)

    def one(shape: Shape) -> np.ndarray:
        grains = [int(generator.choice([1, 1, 2, 4, 16, size])) for size in shape]
        x = generator.standard_normal([-(-size // grain) for size, grain in zip(shape, grains)])
        x = x[np.ix_(*(np.arange(size) // grain for size, grain in zip(shape, grains)))]
        return (x * generator.choice([8, 40, 100, 1000]) + generator.integers(-64, 64)).clip(LOWEST, HIGHEST)

    return tuple(np.array([one(shape) for _ in range(count)], np.int8) for shape in shapes)


def in_types(model: Model, batch: Batch) -> Batch:
    """Bytes, as the inputs of a model's own types that come to those bytes."""
    if not (model.input_types and model.has_graph):
        return batch
    found = []
    for x, (name, value) in zip(batch, model.graph.inputs.items()):
        graph = model.graph
        quantizing = (node for node in graph.nodes if isinstance(node.op, Quantize))
        inner = next((q.value for q in quantizing if any(name in n.inputs for n in graph.needed_for([q.name]))), value)
        real = (x.astype(np.float32) - inner.zero_point) * (inner.scale or 1)
        found.append(real if value.dtype == "float32" else (x.astype(np.int16) + value.low + 128).astype(value.dtype))
    return tuple(found)


def standard_for(model: Model) -> Batch:
    return in_types(model, standard(model.input_shapes))


def standard(shapes: Sequence[Shape]) -> Batch:
    return join(extremes(shapes), noise(shapes))
