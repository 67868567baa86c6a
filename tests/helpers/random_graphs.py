"""Seeded graphs of every target, for the native engine against the interpreter. Needs neither torch nor pytest.

As a program, it tries every path of this CPU: `random_graphs.py COUNT [FIRST_SEED]`.
"""

import collections
import contextlib
import functools
import math
import os
import sys
from dataclasses import replace
from unittest import mock

import numpy as np

from bittrue.files import InputError
from bittrue.graph import bodies, interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Node, Output
from bittrue.simulator.engines.native import fusion, paths
from bittrue.simulator.engines.native.backend import NativeBackend
from bittrue.targets.onnx_runtime import arithmetic as in_float
from bittrue.targets.tflite_micro import older_means, tables
from bittrue.targets.tflite_micro.arithmetic import Arithmetic

CHANNELS = (1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 17, 24, 32, 48, 64, 67, 100)


class Body:
    """Adds the nodes of one layer, and refuses a tensor that would make the test slow."""

    def __init__(self, builder):
        self._builder = builder

    def add(self, op, *inputs):
        if math.prod(self._builder.infer(op, inputs).shape) > 60_000:
            raise InputError("too large")
        return self._builder.add(op, inputs)


class Maker:
    """Adds random operations, mostly each on the last one's result."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        sizes = self.pick((), (self.number(1, 40),), *[tuple(self.pick(1, 2, 3, 5, 8, 12, 16, 19) for _ in "hw")] * 4)
        self.build = GraphBuilder([self.input((self.pick(*CHANNELS), *sizes))])
        self.names, self.values = list(self.build.values), self.build.values
        for _ in range(self.pick(1, 1, 2, 3, 5, 8)):
            with contextlib.suppress(InputError):  # such as a window that does not fit
                self.grow(self.pick(*self.names, *self.names[-1:] * 8))
        outputs = [self.names[-1], *(name for name in self.names if self.rng.random() < 0.3)]
        self.graph = self.build.finish(Output(name, self.exponent()) for name in outputs)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, *options):
        return tuple(self.pick(*options) for _ in range(count))

    def widths(self, count):
        return tuple(self.pick((0, 0), (1, 1), (1, 1), self.numbers(2, 0, 1, 2)) for _ in range(count))

    def add(self, op, *inputs):
        self.names.append(Body(self.build).add(op, *inputs))
        return self.names[-1]

    def like(self, x):
        return self.pick(*(name for name in self.names if self.matches(self.values[name], self.values[x])))

    def matches(self, a, b):
        return a.shape == b.shape and a.is_byte and a.dtype == b.dtype

    def weights(self, *shape):
        kind = self.pick("any", "any", "extreme", "lowest", "small", "sparse")
        drawn = self.rng.integers(-128, 128, shape)
        if kind == "sparse":
            drawn *= self.rng.random(shape[1:]) < 0.1
        drawn = {"extreme": np.where(drawn < 0, -128, 127), "lowest": drawn * 0 - 128, "small": drawn >> 4}.get(
            kind, drawn
        )
        return drawn.astype(np.int8)

    def sums(self, x, transposed=False):
        """A weighted operation without requantizing, and a typical size of its sums."""
        shape, outputs = self.values[x].shape, self.pick(*CHANNELS)
        axes, kind, geometry = len(shape) - 1, ops.Linear, {}
        if axes not in (1, 2) or self.rng.random() < 0.1:
            weight = self.weights(outputs, shape[-1])
        else:
            groups = self.pick(1, 1, 1, shape[0], shape[0], math.gcd(shape[0], self.pick(2, 3, 4)))
            outputs = outputs if groups == 1 else groups * self.pick(1, 1, 1, 2, 3)
            if transposed and axes == 2 and self.rng.random() < 0.2:
                kind, kernel, geometry = (
                    ops.ConvTranspose,
                    self.numbers(2, 1, 3, 3),
                    {"padding": self.numbers(2, 0, 1, 2)},
                )
            else:
                kind, kernel = ops.Conv, self.numbers(axes, 1, 1, 2, 3, 3, 5)
                geometry = {"stride": self.numbers(axes, 1, 1, 1, 2, 3), "dilation": self.numbers(axes, 1, 1, 1, 2)}
                geometry["padding"] = self.widths(axes)
            weight, geometry["groups"] = self.weights(outputs, shape[0] // groups, *kernel), groups
        size = 40 * math.sqrt((weight.astype(float) ** 2).sum() / outputs) + 1
        reach = self.pick(size, size, size, size, size, 2**20, 2**31 - 1)
        bias = self.pick(None, *[self.rng.integers(-int(reach), int(reach) + 1, outputs)] * 3)
        return kind(weight=weight, bias=bias, weight_bits=8, rescale=None, **geometry), size

    def pool(self, axes):
        sizes = self.numbers(axes, 1, 2, 2, 3, 7), self.numbers(axes, 1, 2, 3), self.numbers(axes, 1, 1, 1, 2)
        return ops.Pool(self.pick("max", "avg"), *sizes, self.pick(False, True))

    def move(self, x):
        shape, kind = self.values[x].shape, self.pick("reshape", "transpose", "take", "concat", "pad")
        axis = self.number(0, len(shape) - 1)
        if kind == "reshape":
            total, squeezed = math.prod(shape), tuple(n for n in shape if n > 1) or (1,)
            first = math.gcd(total, self.pick(2, 3, 4, 6, 16))
            second = math.gcd(total // first, self.pick(2, 3, 8))
            rest = total // first // second
            self.add(
                ops.Reshape(
                    self.pick((total,), (first, second * rest), (first, second, rest), squeezed, (1, *squeezed))
                ),
                x,
            )
        elif kind == "transpose":
            self.add(ops.Transpose(tuple(self.rng.permutation(len(shape)).tolist())), x)
        elif kind == "take":
            every = np.arange(size := shape[axis])
            picked = self.pick(
                every[self.number(0, size - 1) :: self.pick(1, 2)], every[: size // 2 + 1], every[::-1], every.repeat(2)
            )
            self.add(ops.Take(axis, tuple(picked.tolist())), x)
        elif kind == "concat":
            self.add(
                ops.Concat(axis), x, *(self.like(x) if self.values[x].is_byte else x for _ in range(self.pick(1, 2)))
            )
        else:
            self.add(self.padding(self.widths(len(shape)), self.values[x]), x)


class ChipMaker(Maker):
    def input(self, shape):
        return ops.Value(shape)

    def exponent(self):
        return self.pick(0, 0, -2, 3)

    def padding(self, widths, value):
        return ops.Pad(widths)

    def grow(self, x):
        value = self.values[x]
        kind = self.pick(*["sums"] * 6, "pool", "pool", "eltwise") if value.is_byte else "shift"
        kind = self.pick(kind, kind, kind, kind, kind, "move", "move", "clip")
        if kind == "sums":
            op, size = self.sums(x, transposed=True)
            shift = self.pick(*[13 - round(math.log2(size))] * 5, self.number(-15, 15))
            step = ops.Rescale.from_shift(shift, self.pick(None, "relu", "relu", "abs"))
            self.add(
                replace(
                    op, rescale=self.pick(*[step] * 12, None, None, ops.Rescale.from_shift(shift, step.activation, 16))
                ),
                x,
            )
        elif kind == "pool" and len(value.shape) in (2, 3):
            self.add(self.pool(len(value.shape) - 1), x)
        elif kind == "eltwise":
            others = [self.like(x) for _ in range(self.pick(1, 1, 1, 2, 15))]
            self.add(ops.Elementwise.saturating(self.pick("add", "add", "sub", "xor", "or")), x, *others)
        elif kind == "clip":
            self.add(ops.Clamp(*self.pick((0, 127), sorted(self.rng.integers(-140, 140, 2).tolist()))), x)
        elif kind == "shift" and value.magnitude < 2**28:
            self.add(ops.Rescale(left_shift=2), x)
        elif value.magnitude < 2**31:
            self.move(x)


class Int8Maker(Maker):
    """Layers with scales, which round once in some graphs and twice in others."""

    def __init__(self, seed):
        rounding = ops.Rounding.ONCE if seed % 9 == 7 else ops.Rounding.TWICE
        self.arithmetic = Arithmetic(rounding=rounding)
        super().__init__(seed)

    def input(self, shape):
        return self.pick(
            *[self.result(0.05, shape, False)] * 6, ops.Value(shape, dtype="float32"), self.unsigned(shape)
        )

    def exponent(self):
        return 0

    def unsigned(self, shape=()):
        return ops.Value(shape, 0, 255, 0.04, self.number(0, 255), "uint8")

    def result(self, scale, shape=(), clamps=True):
        zero = self.pick(-128, -128, 0, self.number(-128, 127))
        ends = self.pick((-128, 127), (zero, 127), (zero, self.number(zero, 127)), (self.number(-128, zero), 127))
        scale = float(np.float32(self.pick(scale * self.rng.uniform(0.5, 2), 2.0 ** round(math.log2(scale)))))
        return ops.Value(shape, *(ends if clamps else (-128, 127)), min(max(scale, 1e-9), 1e9), zero, "int8")

    def padding(self, widths, value):
        return ops.Pad(widths, self.pick(value.zero_point, value.zero_point, self.number(-128, 127)))

    def end_layer(self, name, result):
        """Only a layer's last node has a scale, and may be read by the next one or be an output."""
        self.build.set_quantization(result.scale, result.zero_point)
        self.names.append(name)

    def to_result(self, multiplier, result):
        return ops.Rescale(multiplier, output_zero=result.zero_point, clamp=result.range)

    def grow(self, x):
        value, rank = self.values[x], len(self.values[x].shape)
        kind = self.pick(*["sums"] * 6, "pool", "binary", "binary", "mean", "table", "softmax", "move", "move", "move")
        body = Body(self.build)
        if value.dtype == "float32":
            y = self.pick(self.result(0.05, (), False), self.unsigned())
            self.add(ops.Quantize(y.scale, y.zero_point, y.dtype), x)
        elif value.dtype == "uint8" or kind == "table":
            y = self.pick(*[self.result(value.scale, (), False)] * 3, self.unsigned())
            kernel = self.pick(functools.partial(tables.leaky_relu, 0.1), tables.requantize)
            self.end_layer(body.add(tables.tabulate(kernel, value, y, self.arithmetic), x), y)
        elif kind == "sums":
            op, size = self.sums(x, transposed=True)
            scales = self.pick(np.array([2.0**-7]), self.rng.uniform(0.004, 0.02, len(op.weight))).astype(np.float32)
            scales[0] *= self.pick(*[1] * 12, 1e-7, 1e4, 0)
            y = self.result(value.scale * 0.01 * size / 40)
            rescale = self.to_result(self.arithmetic.for_weights(value, scales, y), y)
            self.end_layer(body.add(replace(op, rescale=rescale, input_zero=value.zero_point), x), y)
        elif kind == "pool" and rank == 3:
            pool = replace(self.pool(2), dilation=(1, 1))
            padding = tuple(self.pick((0, 0), ((n - 1) // 2, n // 2)) for n in pool.window)
            y = self.result(value.scale)
            self.end_layer(bodies.pooling(body, x, replace(pool, padding=padding), y.range), y)
        elif kind == "binary":
            self.binary(body, x)
        elif kind == "mean":
            axes = tuple(axis for axis in range(rank) if self.pick(False, True)) or (rank - 1,)
            y = self.result(value.scale * self.pick(0.1, 1))
            count = math.prod(value.shape[axis] for axis in axes)
            if self.pick(False, False, False, True):
                total = body.add(ops.Reduce(axes), x)
                self.end_layer(body.add(older_means.from_stored_sum(value, y, count), total), y)
                return
            multiplier = self.arithmetic.for_mean(value, y, count)
            self.end_layer(bodies.mean(body, x, axes, value.zero_point, self.to_result(multiplier, y)), y)
        elif kind == "softmax" and value.shape[-1] < 4096:
            is_log = self.pick(False, False, False, True)
            y = ops.Value((), -128, 127, *((1 / 16, 127) if is_log else (1 / 256, -128)))
            op = tables.softmax(replace(value, scale=self.rng.uniform(0.001, 0.4)), y, 1.0, is_log)
            self.end_layer(body.add(op, x), y)
        else:
            self.move(x)

    def operands(self, body, x):
        """The tensor and another like it, or a constant that broadcasts, in either order."""
        other = self.like(x)
        if self.pick(False, True):
            shape = tuple(self.pick(n, 1) if n > 1 else self.pick(1, 1, 3) for n in self.values[x].shape)
            other = body.add(ops.Constant(self.weights(*shape)), x)
            self.end_layer(other, self.result(0.02, (), False))
        return self.pick((x, other), (other, x))

    def binary(self, body, x):
        kind = self.pick("add", "add", "sub", "mul", "prelu", "max", "min")
        operands = self.operands(body, x)
        a, b = (self.values[name] for name in operands)
        zeros = (a.zero_point, b.zero_point)
        y = self.result(a.scale * b.scale * 50 if kind == "mul" else max(a.scale, b.scale) * self.pick(1, 2, 1e-3))
        if kind in ("add", "sub"):
            *own, last = self.arithmetic.for_sum(a, b, y)
            name = bodies.scaled_sum(body, kind, operands, zeros, own, self.to_result(last, y))
        elif kind == "mul":
            name = bodies.scaled_product(body, operands, zeros, self.to_result(self.arithmetic.for_product(a, b, y), y))
        elif kind == "prelu":
            negative = self.to_result(self.arithmetic.for_product(a, b, y), y)
            name = bodies.prelu(body, operands, zeros, self.arithmetic.for_ratio(a, y), negative)
        else:
            name = bodies.extremum(body, kind, operands)
        self.end_layer(name, y)


class FloatMaker(Int8Maker):
    """Layers as ONNX Runtime's kernels compute them, with floating point between their bytes."""

    def input(self, shape):
        return self.pick(self.result(0.05, shape, False), ops.Value(shape, dtype="float32"))

    def result(self, scale, shape=(), clamps=True):
        """Scales of few digits make ties, or near ones."""
        y = super().result(scale, shape, clamps)
        return replace(y, scale=float(np.float32(self.pick(y.scale, y.scale, float(f"{y.scale:.1g}")))))

    def quantization(self, value):
        return in_float.Quantization(np.float32(value.scale), value.zero_point)

    def grow(self, x):
        value, body = self.values[x], Body(self.build)
        layers = [self.weighted] * 5 + [self.binary] * 3
        layers += [self.average, self.average, self.mean, self.matrix_product, self.softmax, self.table, self.clamp]
        if value.dtype == "float32":
            y = self.result(0.05)
            self.add(ops.Quantize(self.pick(y.scale, 0.125), y.zero_point, ties_to_even=True), x)
        elif self.rng.random() < 0.1:
            self.add(ops.Dequantize(np.float32([value.scale]), value.zero_point), x)
        elif self.rng.random() < 0.2:
            self.move(x)
        else:
            self.pick(*layers)(body, x)

    def weighted(self, body, x):
        value = self.values[x]
        op, size = self.sums(x, transposed=True)
        op = replace(op, input_zero=value.zero_point)
        outputs = len(op.weight)
        if self.pick(False, False, True):
            zeros = self.pick(self.rng.integers(-128, 128, outputs), self.numbers(outputs, -128, 127), [3])
            weight = op.weight - np.reshape(zeros, (-1, *[1] * (op.weight.ndim - 1))).astype(np.int16)
            op = replace(op, weight=weight if np.abs(weight).max() > 127 else weight.astype(np.int8))
        scales = self.pick(np.array([2.0**-7]), self.rng.uniform(0.004, 0.02, outputs)).astype(np.float32)
        scales[0] *= self.pick(*[1] * 12, 1e-7, 1e4, 0)
        if isinstance(op, ops.Linear) and self.pick(False, False, True):
            self.add(ops.Dequantize(np.float32(value.scale) * scales), body.add(op, x))
            return
        y = self.result(value.scale * 0.01 * size / 40)
        rescale = in_float.after_products(np.float32(value.scale), scales, self.quantization(y))
        self.end_layer(body.add(replace(op, rescale=replace(rescale, clamp=y.range)), x), y)

    def average(self, body, x):
        value = self.values[x]
        if len(value.shape) not in (2, 3):
            return
        pool = self.pool(len(value.shape) - 1)
        padding = tuple(self.pick((0, 0), ((n - 1) // 2, n // 2)) for n in pool.window)
        y = self.pick(value, self.result(value.scale))
        scales = (value.scale, value.zero_point, y.scale, y.zero_point)
        self.end_layer(body.add(ops.FloatAverage(pool.window, pool.stride, padding, pool.rounding, *scales), x), y)

    def mean(self, body, x):
        value = self.values[x]
        axes = tuple(range(1, len(value.shape))) or (0,)
        y = self.pick(value, self.result(value.scale * 0.3))
        count = math.prod(value.shape[axis] for axis in axes)
        rescale = in_float.after_sum(self.quantization(value), self.quantization(y), count)
        self.end_layer(bodies.mean(body, x, axes, value.zero_point, rescale), y)

    def matrix_product(self, body, x):
        """Of one tensor with the transpose of another like it."""
        other = self.like(x)
        a, b = self.values[x], self.values[other]
        *outer, rows, depth = (1, *a.shape)[-max(len(a.shape), 2) :]
        rank = len(outer) + 3
        columns = body.add(ops.Reshape((*outer, 1, rows, depth)), other)
        columns = body.add(ops.Transpose((*range(rank - 2), rank - 1, rank - 2)), columns)
        operands = body.add(ops.Reshape((*outer, rows, depth, 1)), x), columns
        products = body.add(ops.Elementwise("mul", (a.zero_point, b.zero_point), broadcasts=True), *operands)
        y = self.result(a.scale * b.scale * 100 * depth**0.7)
        rescale = in_float.after_products(np.float32(a.scale), np.float32(b.scale), self.quantization(y))
        scaled = body.add(rescale, body.add(ops.Reduce((rank - 2,)), products))
        self.end_layer(body.add(ops.Reshape((*outer, rows, rows)), scaled), y)

    def softmax(self, body, x):
        value = replace(self.values[x], scale=self.rng.uniform(0.001, 0.4))
        y = self.pick(ops.Value((), scale=1 / 256, zero_point=-128), self.result(1 / 200))
        op = in_float.softmax(self.quantization(value), self.quantization(y), value.shape[-1])
        self.end_layer(body.add(op, x), y)

    def clamp(self, body, x):
        self.end_layer(body.add(ops.Clamp(*sorted(self.rng.integers(-140, 140, 2).tolist())), x), self.values[x])

    def table(self, body, x):
        self.end_layer(body.add(ops.Table(self.weights(256), -128), x), self.result(self.values[x].scale))

    def binary(self, body, x):
        kind = self.pick("add", "add", "mul", "table")
        operands = self.operands(body, x)
        a, b = (self.values[name] for name in operands)
        y = self.result(a.scale * b.scale * 50 if kind == "mul" else max(a.scale, b.scale) * self.pick(1, 2, 2, 1e-3))
        quantizations = [self.quantization(value) for value in (a, b, y)]
        if kind == "add":
            name = body.add(in_float.add(*quantizations), *operands)
        elif kind == "mul":
            rescale = in_float.after_product(*quantizations)
            name = bodies.scaled_product(body, operands, (a.zero_point, b.zero_point), rescale)
        else:
            row = body.add(ops.Rescale(left_shift=8), operands[0])
            index = body.add(ops.Elementwise("add", broadcasts=True), row, operands[1])
            name = body.add(ops.Table(self.weights(256 * 256), -128 * 257), index)
        self.end_layer(name, y)


def random_case(seed):
    """A graph, a batch with the extremes in it, and a number of threads."""
    maker = (ChipMaker, Int8Maker, FloatMaker)[seed % 3](seed)
    (value,) = maker.graph.inputs.values()
    count = maker.pick(1, 1, 2, 3, 5, *[27] * (max(math.prod(x.shape) for x in maker.values.values()) < 3000))
    x = maker.rng.integers(-128, 128, (count, *value.shape))
    x[-1] = maker.pick(x[-1], x[-1], np.where(x[-1] < 0, -128, 127), 127, -128)
    if value.dtype == "float32":
        x = (x + maker.rng.choice([0, 0.3, 0.5], x.shape)) / 16
    return maker.graph, [(x + 128 * (value.dtype == "uint8")).astype(value.dtype)], maker.pick(1, 2, 3)


@contextlib.contextmanager
def on_path(name):
    before, os.environ[paths.SETTING] = os.environ.get(paths.SETTING, ""), name
    try:
        yield
    finally:
        os.environ[paths.SETTING] = before


def as_on_any_cpu():
    """This CPU's paths, with each shortest run that some CPU asks for."""
    for path in paths.supported().values():
        yield from (path._replace(shortest_run=taps) for taps in (2, 3)) if path.adds_pairs else [path]


def wrong_paths(graph, batch, expected, threads=1):
    """Each backend runs twice, so that it also meets an arena with leftovers in it."""
    wrong = []
    for path in as_on_any_cpu():
        with mock.patch.object(paths, "chosen", lambda path=path: path):
            backend = NativeBackend(graph, threads)
        backend([x[::-1, ::-1] for x in batch])
        found = backend(batch)
        wrong += [path.name] * (len(found) != len(expected) or not all(map(np.array_equal, found, expected)))
    return list(dict.fromkeys(wrong))


def try_seeds(seeds):
    """The seeds and paths that differ, and how many operations ran natively and on the interpreter."""
    wrong, counts = [], collections.Counter()
    for seed in seeds:
        graph, batch, threads = random_case(seed)
        tensors = interpreter.run(graph, batch)
        expected = [tensors[x.tensor] * 2.0**x.exponent for x in graph.outputs]
        wrong += [(seed, name) for name in wrong_paths(graph, batch, expected, threads)]
        lacked = [part.name for part in NativeBackend(graph, 1).parts if isinstance(part, Node)]
        for node in fusion.fuse(graph, graph.needed_for(x.tensor for x in graph.outputs)):
            counts["interpreter" if node.name in lacked else "native", type(node.op).__name__] += 1
    return wrong, counts


if __name__ == "__main__":
    count, first, *_ = *map(int, sys.argv[1:]), 0
    wrong, counts = try_seeds(range(first, first + count))
    print(*(f"{where}: {number} {name}" for (where, name), number in sorted(counts.items())), sep="\n")
    print(f"{count} graphs on {', '.join(paths.supported())}: {len(wrong)} differ", *wrong[:20])
    sys.exit(bool(wrong))
