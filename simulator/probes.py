"""Inputs that need no data set: extremes and seeded noise. They are made as int8, one array for each model input."""

from collections.abc import Sequence

import numpy as np

from bittrue.files.values import HIGHEST, LOWEST, Array, Batch, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.graph.passes.states import steps_to_fill

_TIE_INPUTS = 3


def join(*batches: Batch) -> Batch:
    return tuple(np.concatenate(parts) for parts in zip(*batches))


def extremes(shapes: Sequence[Shape]) -> Batch:
    """Four inputs: all lowest, all highest, all zero, and the two limits in a chequerboard."""

    def of_shape(shape: Shape) -> Array:
        is_odd = sum(np.indices(shape, sparse=True)) % 2
        levels = [np.full(shape, level) for level in (LOWEST, HIGHEST, 0)]
        return np.array([*levels, np.where(is_odd, HIGHEST, LOWEST)], np.int8)

    return tuple(map(of_shape, shapes))


def uniform(shapes: Sequence[Shape], count: int, seed: int = 0) -> Batch:
    generator = np.random.default_rng(seed)
    return tuple(generator.integers(LOWEST, HIGHEST + 1, (count, *shape), np.int8) for shape in shapes)


def noise(shapes: Sequence[Shape]) -> Batch:
    """Five inputs: three uniform, one with every value at a limit, and one faint enough not to saturate."""
    batch = uniform(shapes, 5)
    for x in batch:
        x[3] = np.where(x[3] < 0, LOWEST, HIGHEST)
        x[4] >>= 4
    return batch


def varied(shapes: Sequence[Shape], count: int, seed: int = 2) -> Batch:
    """Noise of many strengths and mean levels, in blocks of many sizes."""
    generator = np.random.default_rng(seed)

    def one_input(shape: Shape) -> Array:
        blocks = [int(generator.choice([1, 1, 2, 4, 16, size])) for size in shape]
        coarse = generator.standard_normal([-(-size // block) for size, block in zip(shape, blocks)])
        x = coarse[np.ix_(*(np.arange(size) // block for size, block in zip(shape, blocks)))]
        strength = generator.choice([8, 40, 100, 1000])
        level = generator.integers(-64, 64)
        return (x * strength + level).clip(LOWEST, HIGHEST)

    return tuple(np.array([one_input(shape) for _ in range(count)], np.int8) for shape in shapes)


def _first_quantization(graph: Graph, name: str) -> ops.Quantize | None:
    for node in graph.nodes:
        if isinstance(node.op, ops.Quantize) and any(name in step.inputs for step in graph.needed_for([node.name])):
            return node.op
    return None


def _as_int16(x: Array) -> Array:
    """Bytes become the high bytes, and the low ones are noise. Zero stays zero, and the limits become the limits."""
    noise = np.random.default_rng(3).integers(0, 256, x.shape[1:])
    low_bytes = np.select([x == HIGHEST, (x == LOWEST) | (x == 0)], [255, 0], (noise + 37 * x.astype(np.int64)) % 256)
    return (x.astype(np.int64) * 256 + low_bytes).astype(np.int16)


def _as_floats(graph: Graph, name: str, x: Array) -> Array:
    """The real values that the first quantization of this input turns into `x`."""
    op = _first_quantization(graph, name)
    if op is not None and op.dtype == "int16":
        x = _as_int16(x)
    return x.astype(np.float32) if op is None else (x.astype(np.float32) - op.zero_point) * op.scale


def ties_of(op: ops.Quantize) -> Array:
    """The float32 nearest to each tie, and its two neighbours. The outermost lie past the range."""
    ties = ((np.arange(LOWEST - 2, HIGHEST + 2) - op.zero_point + 0.5) * op.scale).astype(np.float32)
    return np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])


def _last_index(graph: Graph, name: str) -> int | None:
    """If the input holds indices for a gather: the largest that is in range. tflite-micro reads astray past it."""
    limits = []
    for layer in graph.layers:
        clamps = [node for node in layer.body if isinstance(node.op, ops.Clamp)]
        has_computed_indices = layer.kind in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP") and clamps
        ahead = graph.needed_for([clamps[0].name]) if has_computed_indices else []
        follows_lookup = any(isinstance(node.op, ops.Table) for node in ahead)  # so its indices are not the input's
        if not follows_lookup and any(name in node.inputs for node in ahead):
            limits.append(clamps[0].value.high)
    return min(limits, default=None)


def as_model_inputs(model: Model, batch: Batch) -> Batch:
    """Convert int8 test vectors to the model's input types, so that they still cover each input's range."""
    if not (model.input_types and model.has_graph):
        return batch
    converted = []
    for x, (name, value) in zip(batch, model.graph.inputs.items()):
        last_index = _last_index(model.graph, name) if value.dtype == "int32" else None
        if value.dtype == "float32":
            converted.append(_as_floats(model.graph, name, x))
        elif last_index is not None:
            converted.append(((_as_int16(x).astype(np.int64) + 2**15) * (last_index + 1) >> 16).astype(np.int32))
        elif not value.is_byte:
            converted.append(_as_int16(x).astype(value.dtype))
        else:
            converted.append((x.astype(np.int16) - LOWEST + value.low).astype(value.dtype))
    return tuple(converted)


def near_ties(model: Model) -> Batch:
    """Inputs whose floats lie on and beside the ties of their quantization, if that rounds ties to even. Else none."""
    quantizations = {}
    if model.input_types and model.has_graph:
        for index, (name, value) in enumerate(model.graph.inputs.items()):
            op = _first_quantization(model.graph, name) if value.dtype == "float32" else None
            if op is not None and op.ties_to_even:
                quantizations[index] = op
    count = _TIE_INPUTS if quantizations else 0
    batch = list(as_model_inputs(model, uniform(model.input_shapes, count, seed=5)))
    for index, op in quantizations.items():
        shuffled = np.random.default_rng(index).permutation(ties_of(op))
        batch[index] = np.resize(shuffled, batch[index].shape)
    return tuple(batch)


def default_batch(shapes: Sequence[Shape]) -> Batch:
    return join(extremes(shapes), noise(shapes))


def default_inputs(model: Model) -> Batch:
    """What a model is compared on when the user gives no inputs."""
    batch = default_batch(model.input_shapes)
    if model.is_sequence and model.has_graph:  # so that the usual inputs find the state full
        batch = join(varied(model.input_shapes, steps_to_fill(model.graph)), batch)
    return join(as_model_inputs(model, batch), near_ties(model))
