"""Seeded graphs of every operation: their ranges hold, and each back end and the stored format give the same values."""

import dataclasses

import numpy as np
import onnx
import pytest

from bittrue.exporter.onnx.integer import writer
from bittrue.files import UnsupportedError, onnx_sessions
from bittrue.graph import in_onnx, interpreter, ops, serialize
from bittrue.simulator.engines.onnxruntime.backend import OnnxRuntimeBackend
from bittrue.simulator.engines.torch_backend import TorchBackend

from helpers.random_graphs import random_case

SEEDS = [range(start, start + 40) for start in range(0, 360, 40)]


def cases(seeds):
    for seed in seeds:
        graph, batch, _ = random_case(seed)
        yield seed, graph, batch, interpreter.outputs(graph, interpreter.run(graph, batch))


@pytest.mark.parametrize("seeds", SEEDS)
def test_no_value_leaves_its_range_or_its_type(seeds):
    for seed, graph, batch, _ in cases(seeds):
        for name, values in interpreter.run(graph, batch).items():
            value = graph.values[name]
            assert np.array_equal(values.astype(value.dtype), values), (seed, name)
            assert value.dtype == "float32" or value.low <= values.min() <= values.max() <= value.high, (seed, name)


def exported(graph, threads):
    file = writer.build(graph)
    onnx.checker.check_model(file, full_check=True)
    return lambda batch: onnx_sessions.session(file, threads).run(None, {"input0": batch[0]})


def stored_and_read_back(graph, threads):
    file = writer.build(graph)
    in_onnx.embed(file, graph)
    read_back, _ = in_onnx.extract(file)
    assert [node.value for node in read_back.nodes] == [node.value for node in graph.nodes]
    return lambda batch: interpreter.outputs(read_back, interpreter.run(read_back, batch))


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("back_end", [OnnxRuntimeBackend, TorchBackend, exported, stored_and_read_back])
def test_back_ends_equal_the_interpreter(back_end, seeds):
    compared = 0
    for seed, graph, batch, expected in cases(seeds):
        try:
            compute = back_end(graph, 1)
        except UnsupportedError:  # such as sums past 32 bits
            continue
        assert all(map(np.array_equal, compute(batch), expected)), seed
        compared += 1
    assert compared > len(seeds) * 0.7


def test_the_stored_format_has_every_field():
    for kind, stored in serialize._FORMAT.values():
        assert sorted(stored.values()) == sorted(field.name for field in dataclasses.fields(kind))
    assert {kind for kind, _ in serialize._FORMAT.values()} >= set(interpreter.OPERATIONS)


def test_the_stored_format_is_spelt_as_released():
    op = ops.Rescale(ops.Multiplier((2**30 + 1,), (-3,), ops.Rounding.TWICE), output_zero=5, clamp=(5, 127))
    assert serialize.encode(op, dict) == {
        "type": "rescale",
        "multiplier": {"type": "multiplier", "fractions": [2**30 + 1], "shifts": [-3], "rounding": "twice"},
        "output_zero": 5,
        "clamp": [5, 127],
    }
