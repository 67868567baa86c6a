"""Inputs that need no data set: extremes and seeded noise."""

from collections.abc import Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Batch, Shape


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


def standard(shapes: Sequence[Shape]) -> Batch:
    return join(extremes(shapes), noise(shapes))
