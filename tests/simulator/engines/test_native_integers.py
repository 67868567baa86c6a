"""The native kernels for integers of any size against the interpreter, on seeded graphs of single operations."""

import random

import numpy as np
import pytest

from bittrue.files import InputError
from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Node, Output, input_name
from bittrue.simulator.engines.native import paths
from bittrue.simulator.engines.native.backend import NativeBackend

LIMITS = [(-128, 127), (0, 100), (-(2**15), 2**15 - 1), (-7, 300), (-(2**20), 2**20), (-(2**31), 2**31 - 1)]


class Maker(GraphBuilder):
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.RandomState(seed)
        shape = (self.pick(1, 3, 8, 19), self.pick(1, 4), self.pick(2, 5, 17))
        dtypes = [self.pick("int8", "int16", "int16", "int32") for _ in range(2)]
        super().__init__([ops.Value(shape, np.iinfo(x).min, np.iinfo(x).max, dtype=x) for x in dtypes])

    def pick(self, *options):
        return self.random.choice(options)

    def rescale(self, rounding=None, channels=1, **more):
        rounding = rounding or self.pick(ops.Rounding.TWICE, ops.Rounding.TWICE, ops.Rounding.ONCE, None)
        multiplier = ops.Multiplier.power_of_two(self.pick(-9, -1, 0, 2))
        if rounding:
            fractions = self.numbers.randint(2**14, 2**15, channels) << 16
            fractions += 0 if rounding == ops.Rounding.ONCE_IN_64_BITS else self.pick(0, 12345)
            shifts = self.pick(-12, -5, 0, 1) + self.numbers.randint(0, 2, channels)
            multiplier = ops.Multiplier(tuple(fractions.tolist()), tuple(shifts.tolist()), rounding)
        return ops.Rescale(multiplier, output_zero=self.pick(0, 0, -9, 100), clamp=self.pick(*LIMITS), **more)

    def weighted(self, kind, shape, **more):
        rounding = self.pick(ops.Rounding.TWICE, ops.Rounding.ONCE_IN_64_BITS, None)
        return kind(
            weight=self.numbers.randint(-128, 128, shape).astype(np.int8),
            bias=self.numbers.randint(-9999, 9999, shape[0], np.int64),
            weight_bits=8,
            rescale=rounding and self.rescale(rounding, self.pick(1, shape[0])),
            input_zero=self.pick(0, 0, -3),
            **more,
        )

    def constant(self, shape):
        dtype = self.pick("int8", "int16", "int32")
        values = self.numbers.randint(-128, 128, [self.pick(1, size) for size in shape]) * (
            1 if dtype == "int8" else 200
        )
        return self.add(ops.Constant(values.astype(dtype)), [input_name(0)])

    def step(self, x):
        value, axis = self.values[x], self.pick(0, 1, 2)
        channels = value.shape[0]
        peer = self.pick(*(name for name, other in self.values.items() if other.shape == value.shape))
        window = {"stride": (1, self.pick(1, 2)), "dilation": (1, 1), "padding": ((1, 0), (1, 1))}
        match self.random.randrange(13):
            case 0:
                return self.add(self.rescale(input_zero=self.pick(0, 5), left_shift=self.pick(0, 0, 7)), [x])
            case 1 | 2:
                kind, zeros = self.pick("add", "sub", "mul", "max", "min"), self.pick((), (3, -100))
                op = ops.Elementwise(kind, zeros, self.pick(*LIMITS), broadcasts=True)
                return self.add(op, self.random.sample([x, self.pick(peer, self.constant(value.shape))], 2))
            case 3 if value.high - value.low < 2**17:
                dtype = self.pick("int8", "int16", "int32")
                entries = self.numbers.randint(np.iinfo(dtype).min, np.iinfo(dtype).max, value.high - value.low + 1)
                return self.add(ops.Table(entries.astype(dtype), value.low), [x])
            case 4:
                return self.add(ops.Reduce(self.pick((axis,), (0, 2)), self.pick(0, -4)), [x])
            case 5:
                return self.add(ops.Pool(self.pick("max", "avg"), (2, 3), rounding=True, **window), [x])
            case 6:
                return self.add(ops.Concat(axis), [x, peer])
            case 7:
                return self.add(ops.Pad(((0, self.pick(0, 1)), (1, 0), (0, 2)), self.pick(0, -5)), [x])
            case 8:
                return self.add(ops.Take(axis, tuple(self.numbers.randint(0, value.shape[axis], 3).tolist())), [x])
            case 9:
                return self.add(ops.Transpose(tuple(self.random.sample(range(3), 3))), [x])
            case 10 if value.magnitude <= 2**15:
                groups = self.pick(1, channels)
                shape = (self.pick(1, 2) * groups * (1 if groups > 1 else self.pick(1, 9)), channels // groups, 2, 3)
                return self.add(self.weighted(ops.Conv, shape, groups=groups, **window), [x])
            case 11 if value.magnitude <= 2**15:
                return self.add(self.weighted(ops.Linear, (self.pick(1, 11, 33), value.shape[2])), [x])
        return self.add(ops.Clamp(*self.pick(*LIMITS)), [x])

    def graph(self):
        results = [input_name(0)]
        while len(results) < 7:
            try:
                y = self.step(results[-1])
            except InputError:  # such as a sum that single rounding leaves undefined
                continue
            results.append(self.add(ops.Clamp(*LIMITS[-1]), [y]) if self.values[y].dtype == "int64" else y)
        return self.finish(Output(name) for name in self.pick(results[1:], results[-1:]))


@pytest.mark.skipif(not paths.is_built(), reason="the kernels are not built")
@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 700), marks=pytest.mark.slow)])
def test_every_path_gives_the_interpreters_results(seeds, monkeypatch):
    interpreted, nodes = 0, 0
    for seed in seeds:
        maker = Maker(seed)
        graph = maker.graph()
        inputs = [
            (maker.numbers.randint(x.low, x.high + 1, (3, *x.shape), np.int64) >> maker.pick(0, 0, 6)).astype(x.dtype)
            for x in graph.inputs.values()
        ]
        expected = interpreter.outputs(graph, interpreter.run(graph, inputs))
        for path in paths.supported():
            monkeypatch.setenv(paths.SETTING, path)
            backend = NativeBackend(graph, threads=1)
            assert all(map(np.array_equal, backend(inputs), expected)), (seed, path)
            interpreted += sum(isinstance(part, Node) for part in backend.parts)
            nodes += len(graph.needed_for(output.tensor for output in graph.outputs))
    assert interpreted < nodes / 4
