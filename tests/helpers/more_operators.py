"""Seeded files for the operators that rearrange, gather, add up and divide. Nothing here is bittrue's."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from helpers.int8_files import Maker, inputs_for
from helpers.litert import schema, unpacked

_OPTIONS = {"L2_NORMALIZATION": "L2Norm", "BATCH_MATMUL": "BatchMatMul"}
_OPTIONS |= dict.fromkeys(("SUM", "REDUCE_MAX", "REDUCE_MIN"), "Reducer")
# So large that in a new process it comes fresh from the system, as zeros.
# SPACE_TO_BATCH_ND pads with what it finds there.
_ARENA_BYTES = 2**26


class MoreMaker(Maker):
    """Each method that `MAKERS` names makes its own operands, and returns the results."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype = dtype

    def add(self, kind, inputs, *outputs, **options):
        y = super().add(kind, inputs, *outputs, **options)
        if kind in _OPTIONS:
            op, name = self.graph.operators[-1], f"{_OPTIONS[kind]}Options"
            op.builtinOptionsType, op.builtinOptions = (
                getattr(schema.BuiltinOptions, name),
                getattr(schema, f"{name}T")(),
            )
            vars(op.builtinOptions).update(options)
        return y

    def sizes(self, *ranks):
        return [self.pick(1, 1, 2), *(self.pick(1, 2, 3, 5, 8) for _ in range(self.pick(*ranks) - 1))]

    def new(self, shape, around=0.05, zero=None, data=None):
        if self.dtype == "int16":
            return self.tensor(shape, "int16", self.scale(around / 256), 0, data)
        return self.tensor(shape, "int8", self.scale(around), zero, data)

    def given(self, shape, **more):
        self.graph.inputs.append(len(self.graph.tensors))
        return self.new(shape, **more)

    def noise(self, shape):
        limits = np.iinfo(self.dtype)
        return self.numbers.randint(limits.min, limits.max + 1, shape)

    def constant_or_given(self, shape, **more):
        return self.new(shape, data=self.noise(shape), **more) if self.pick(0, 1) else self.given(shape, **more)

    def same(self, x, shape=None, **more):
        return self.like(x, shape, dtype=self.dtype, **more)

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def unpack(self, kind):
        x = self.given(self.sizes(2, 3, 4))
        axis = self.axis(x.shape)
        parts = [self.same(x, np.delete(x.shape, axis)) for _ in range(x.shape[axis])]
        self.add(kind, [x], *parts, num=len(parts), axis=axis)
        return parts

    def to_batch(self, x, block, widths):
        sizes = [(size + sum(width)) // step for size, width, step in zip(x.shape[1:], widths, block)]
        y = self.same(x, [x.shape[0] * math.prod(block), *sizes, x.shape[-1]])
        return self.add("SPACE_TO_BATCH_ND", [x, self.integers(block), self.integers(widths)], y)

    def to_space(self, x, block, crops):
        sizes = [size * step - sum(crop) for size, crop, step in zip(x.shape[1:], crops, block)]
        y = self.same(x, [x.shape[0] // math.prod(block), *sizes, x.shape[-1]])
        return self.add("BATCH_TO_SPACE_ND", [x, self.integers(block), self.integers(crops)], y)

    def space_to_batch(self, kind):
        x = self.given(self.sizes(3, 4))
        block, before = ([self.pick(*options) for _ in x.shape[2:]] for options in ((1, 2, 3), (0, 1, 2)))
        widths = [[first, -(size + first) % step] for size, first, step in zip(x.shape[1:], before, block)]
        return [self.to_batch(x, block, widths)]

    def batch_to_space(self, kind):
        count, *sizes = self.sizes(3, 4)
        block = [self.pick(3, 4) for _ in sizes[1:]]
        crops = [[self.pick(0, 1), self.pick(0, 1)] for _ in block]
        return [self.to_space(self.given([count * math.prod(block), *sizes]), block, crops)]

    def on_several_images(self, kind):
        """As Keras writes a dilated convolution."""
        x = self.to_batch(self.given([self.pick(1, 2), 8, 12, self.pick(1, 3, 4)]), [2, 3], [[0, 0], [0, 0]])
        y = {"CONV_2D": self.conv_2d, "DEPTHWISE_CONV_2D": self.depthwise_conv_2d}.get(kind, self.pool)(x, kind)
        y.shape[0] = x.shape[0]
        return [self.to_space(y, [2, 3], [[0, 1], [1, 0]])]

    def depth(self, kind):
        (count, rows, columns, channels), block = self.sizes(4), self.pick(1, 2, 2, 3)
        shapes = [[count, rows * block, columns * block, channels], [count, rows, columns, channels * block**2]]
        before, after = shapes if kind == "SPACE_TO_DEPTH" else shapes[::-1]
        x = self.given(before)
        return [self.add(kind, [x], self.same(x, after), blockSize=block)]

    def mirror_pad(self, kind):
        x, mode = self.given(self.sizes(2, 3, 4)), self.pick(0, 1)
        widths = [[self.random.randrange(size + mode) for _ in range(2)] for size in x.shape]
        return [self.add(kind, [x, self.integers(widths)], self.same(x, np.add(x.shape, np.sum(widths, 1))), mode=mode)]

    def reverse(self, kind):
        x = self.given(self.sizes(3, 4))
        return [self.add(kind, [x, self.integers(self.pick([1], [-1], [2, 1], [0, 1, 2]))], self.same(x))]

    def broadcast_to(self, kind):
        shape = self.sizes(2, 3, 4)
        x = self.given([self.pick(1, size) for size in shape[self.pick(0, 1) :]])
        return [self.add(kind, [x, self.integers(shape)], self.same(x, shape))]

    def fill(self, kind):
        x = self.given(self.sizes(2, 3))
        filled = self.add(kind, [self.integers(x.shape), self.same(x, [], data=self.noise([]))], self.same(x))
        return [self.add("MAXIMUM", [x, filled], self.same(x)), filled]

    def update_slice(self, kind):
        x = self.given(self.sizes(2, 3, 4))
        shape = [self.random.randint(1, size) for size in x.shape]
        starts = self.integers([self.random.randint(-1, size) for size in x.shape])
        return [self.add(kind, [x, self.same(x, shape, data=self.noise(shape)), starts], self.same(x))]

    def indices(self, shape, size, is_computed):
        if not is_computed:
            return self.integers(self.numbers.randint(0, size, shape))
        scores = self.given([*shape, size])
        return self.add("ARG_MAX", [scores, self.integers(-1)], self.tensor(shape, "int32"), outputType=2)

    def gather(self, kind):
        shape, is_computed = self.sizes(2, 3, 4), self.pick(0, 1)
        x = self.constant_or_given(shape) if is_computed else self.given(shape)
        axis = self.axis(shape)
        before, after = shape[: axis % len(shape)], shape[axis % len(shape) + 1 :]
        batch_axes, sizes = self.random.randint(0, len(before)), self.pick([], [4], [2, 3])
        indices = self.indices([*shape[:batch_axes], *sizes][:3], shape[axis], is_computed)
        y = self.same(x, [*before, *indices.shape[batch_axes:], *after])
        return [self.add(kind, [x, indices], y, axis=axis, batchDims=batch_axes)]

    def embedding_lookup(self, kind):
        shape = [self.pick(3, 200), *self.sizes(2, 3)[1:]]
        table = self.new(shape, zero=0, data=self.noise(shape))
        return [self.add(kind, [self.indices([5], shape[0], True), table], self.same(table, [5, *shape[1:]]))]

    def gather_nd(self, kind):
        x, sizes = self.given(self.sizes(2, 3, 4)), self.pick([4], [2, 3])
        depth = self.random.randint(1, len(x.shape))
        indices = self.integers(self.numbers.randint(0, x.shape[:depth], [*sizes, depth]))
        return [self.add(kind, [x, indices], self.same(x, [*sizes, *x.shape[depth:]]))]

    def batch_matmul(self, kind):
        rows, columns, terms = self.pick(1, 4, 7), self.pick(1, 5, 18), self.pick(1, 6, 33)
        stacks = self.pick(([], []), ([1], []), ([1], [1]), ([1, 3], [1, 3]), ([2, 1], [3]), ([3], [1]), ([], [2]))
        adj_x, adj_y = self.pick(False, True), self.pick(False, True)
        a = self.given([*stacks[0], *([terms, rows] if adj_x else [rows, terms])])
        b = self.constant_or_given(
            [*stacks[1], *([columns, terms] if adj_y else [terms, columns])], zero=self.pick(0, None)
        )
        y = self.new([*np.broadcast_shapes(*map(tuple, stacks)), rows, columns], 0.3 * terms**0.5)
        return [self.add(kind, [a, b], y, adjX=adj_x, adjY=adj_y)]

    def of_two(self, kind):
        """The first input of a file has each of the 256 bytes, so the first shapes give every pair."""
        first, second = self.pick(([1, 256, 1], [1, 1, 256]), ([1, 5, 4, 3], [1, 5, 4, 3]), ([2, 5, 3], [3]))
        operands = [self.given(first), self.given(second)][:: self.pick(1, -1)]
        y = self.new(np.broadcast_shapes(first, second), self.pick(0.02, 0.5))
        return [self.add(kind, operands, y, **(self.activation() if kind == "DIV" else {}))]

    def of_one(self, kind):
        x = self.given([1, 256], around=self.pick(0.005, 0.05), zero=-128 if kind == "RSQRT" else None)
        return [self.add(kind, [x], self.pick(self.same(x), self.new(x.shape, 0.02), self.new(x.shape, 0.02)))]

    def l2_normalization(self, kind):
        x = self.given(
            self.pick([1, 300, 2], [1, 40, 1], [2, 3, 4, 9], [1, 128], [1, 3, 2000], [1, 30000]),
            zero=self.pick(0, 0, None),
        )
        return [self.add(kind, [x], self.tensor(x.shape, scale=1 / 128, zero=0))]

    def add_n(self, kind):
        x = self.given(self.sizes(2, 4))
        others = [self.same(x, data=self.noise(x.shape)) for _ in range(self.pick(1, 2, 19))]
        return [self.add(kind, [x, *others, x][: self.pick(2, 21, 21)], self.new(x.shape, 0.3))]

    def cumsum(self, kind):
        x = self.given(self.pick(self.sizes(2, 3, 4), [1, 37]))
        options = {"exclusive": self.pick(False, True), "reverse": self.pick(False, True)}
        return [self.add(kind, [x, self.integers(self.axis(x.shape))], self.new(x.shape, 0.3), **options)]

    def reduction(self, kind):
        x, keeps = self.given(self.sizes(2, 3, 4)), self.pick(False, True)
        axes = [self.axis(x.shape) for _ in range(self.pick(1, 2, 3))]
        shape = np.zeros(x.shape).sum(tuple({axis % len(x.shape) for axis in axes}), keepdims=keeps).shape
        y = self.new(shape, 0.3) if kind == "SUM" else self.same(x, shape)
        return [self.add(kind, [x, self.integers(axes)], y, keepDims=keeps)]

    def arg(self, kind):
        x = self.given(self.pick(self.sizes(2, 3, 4), [1, self.pick(10, 1001)]))
        axis = self.pick(-1, self.axis(x.shape))
        return [self.add(kind, [x, self.integers(axis)], self.tensor(np.delete(x.shape, axis), "int32"), outputType=2)]

    def compared(self, kind, a, b):
        return self.add(kind, [a, b], self.tensor(np.broadcast_shapes(tuple(a.shape), tuple(b.shape)), "bool"))

    def comparison(self, kind):
        around = self.pick(0.002, 0.05)
        first, second = self.pick(([1, 256, 1], [1, 1, 256]), ([1, 30, 1], [1, 1, 30]), ([2, 50, 3], [3]))
        return [self.compared(kind, self.given(first, around=around, zero=0), self.given(second, around=around))]

    def condition(self, shape):
        if self.dtype == "int16" or self.pick(0, 0, 1):
            return self.tensor(shape, "bool", data=self.numbers.randint(0, 2, shape))
        return self.compared("LESS", self.given(shape, zero=0), self.new([], data=3, zero=0))

    def logical(self, kind):
        operands = [self.compared("GREATER", self.given([1, 9, 4], zero=0), self.given([1, 9, 4], zero=0))]
        if kind != "LOGICAL_NOT":
            operands.append(self.condition(self.pick([1, 9, 4], [4])))
        return [self.add(kind, operands, self.tensor([1, 9, 4], "bool"))]

    def select(self, kind):
        x, shape = self.given([1, 6, 5]), self.pick([1, 6, 5], [5], [])
        operands = [x, self.same(x, shape, data=self.noise(shape))][:: self.pick(1, -1)]
        return [self.add(kind, [self.condition(self.pick([1, 6, 5], [6, 1])), *operands], self.same(x))]

    def cast(self, kind):
        x = self.given([1, 6, 5])
        operands = [x, self.condition(x.shape)]
        return [self.add(kind, [y], self.tensor(x.shape, dtype)) for y in operands for dtype in ("int32", "float32")]


MAKERS = {
    "UNPACK": MoreMaker.unpack,
    "SPACE_TO_BATCH_ND": MoreMaker.space_to_batch,
    "BATCH_TO_SPACE_ND": MoreMaker.batch_to_space,
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"), MoreMaker.on_several_images),
    **dict.fromkeys(("SPACE_TO_DEPTH", "DEPTH_TO_SPACE"), MoreMaker.depth),
    "MIRROR_PAD": MoreMaker.mirror_pad,
    "REVERSE_V2": MoreMaker.reverse,
    "BROADCAST_TO": MoreMaker.broadcast_to,
    "FILL": MoreMaker.fill,
    "DYNAMIC_UPDATE_SLICE": MoreMaker.update_slice,
    "GATHER": MoreMaker.gather,
    "GATHER_ND": MoreMaker.gather_nd,
    "EMBEDDING_LOOKUP": MoreMaker.embedding_lookup,
    "BATCH_MATMUL": MoreMaker.batch_matmul,
    **dict.fromkeys(("SQUARED_DIFFERENCE", "DIV"), MoreMaker.of_two),
    **dict.fromkeys(("ABS", "ELU", "RSQRT", "ZEROS_LIKE"), MoreMaker.of_one),
    "L2_NORMALIZATION": MoreMaker.l2_normalization,
    "ADD_N": MoreMaker.add_n,
    "CUMSUM": MoreMaker.cumsum,
    **dict.fromkeys(("SUM", "REDUCE_MAX", "REDUCE_MIN"), MoreMaker.reduction),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), MoreMaker.arg),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"), MoreMaker.comparison),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"), MoreMaker.logical),
    "SELECT_V2": MoreMaker.select,
    "CAST": MoreMaker.cast,
}
_IN_INT16 = ["UNPACK", "REVERSE_V2", "BROADCAST_TO", "DYNAMIC_UPDATE_SLICE"]
_IN_INT16 += ["BATCH_MATMUL", "SQUARED_DIFFERENCE", "ABS", "SUM", "SELECT_V2", "CAST"]
CASES = [(kind, "int8") for kind in MAKERS] + [(kind, "int16") for kind in _IN_INT16]


def seeded_file(kind, dtype, seed):
    maker = MoreMaker(seed, dtype)
    return maker.content(*MAKERS[kind](maker, kind))


def seeded_inputs(content, dtype, count):
    inputs = inputs_for(content, count)
    if dtype == "int8":
        return inputs
    numbers = np.random.RandomState(0)
    found = tuple(numbers.randint(-(2**15), 2**15, x.shape).astype(np.int16) for x in inputs)
    for x in found:
        x[0] = numbers.choice([-(2**15), 2**15 - 1, 0], x.shape[1:])
    return found


def answers(content, inputs):
    """tflite-micro's outputs, each as (inputs, values).

    SPACE_TO_BATCH_ND pads with memory that it never sets, so such a file runs in a new process, with a zeroed arena.
    """
    pytest.importorskip("tflite_micro")
    codes = {code.builtinCode for code in unpacked(content).operatorCodes}
    if schema.BuiltinOperator.SPACE_TO_BATCH_ND not in codes:
        return _answers_in_this_process(content, inputs)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_answers_in_this_process, content, inputs).result()


def _answers_in_this_process(content, inputs):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter, graph = (
        runtime.Interpreter.from_bytes(content, arena_size=_ARENA_BYTES),
        unpacked(content).subgraphs[0],
    )
    rows = []
    for row in zip(*inputs):
        for index, x in enumerate(row):
            interpreter.set_input(np.ascontiguousarray(x).reshape(graph.tensors[graph.inputs[index]].shape), index)
        interpreter.invoke()
        rows.append([np.ravel(interpreter.get_output(index)).copy() for index in range(len(graph.outputs))])
    return [np.stack(parts) for parts in zip(*rows)]
