"""The native engine, on every path of this CPU. `make test-sanitized` runs this file too."""

import copy
import functools
import os
import pickle
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import bittrue
from bittrue.graph import interpreter, ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Node, Output, input_name
from bittrue.graph.model import Model
from bittrue.layers.capture.captured import capture
from bittrue.simulator.engines.native import linear_sums, pair_sums, paths, products
from bittrue.simulator.engines.native.backend import NativeBackend
from bittrue.simulator.engines.native.lowering import RULES
from bittrue.targets.max7800x.devices import MAX78002
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

from helpers.common import DATA, NETWORKS, SHARED, assert_same, needs_shared, network, noise, outputs_of, small_net
from helpers.export_cases import GROUPS
from helpers.float_kernels import KERNELS, kernel_case
from helpers.int8_files import OPERATORS, Maker, inputs_for, near_ties, on_micro, single_operator, small_network
from helpers.random_graphs import on_path, try_seeds, wrong_paths

CASES = {name: make for group in GROUPS.values() for name, make in group.items()}


def chain(shape, *steps):
    builder, x = GraphBuilder([shape if isinstance(shape, ops.Value) else ops.Value(shape)]), input_name(0)
    for op in steps:
        x = builder.add(op, [x])
    return builder.finish([Output(x)])


def conv(channels, outputs, weight=None):
    weight = noise(outputs, channels, 3, 3) if weight is None else np.full((outputs, channels, 3, 3), weight, np.int8)
    geometry = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
    return ops.Conv(weight=weight, bias=None, weight_bits=8, rescale=ops.Rescale.from_shift(-4), **geometry)


def interpreted(graph, batch):
    return interpreter.outputs(graph, interpreter.run(graph, batch))


def lacked(graph):
    return [type(part.op) for part in NativeBackend(graph, 1).parts if isinstance(part, Node)]


@functools.cache
def busy():
    """Large enough for threads to share its layers."""
    graph = chain((3, 40, 40), conv(3, 48), ops.Pool("max", (2, 2), (2, 2), (1, 1)), conv(48, 40))
    x = noise(7, 3, 40, 40)
    return Model.of(graph, MAX78002), x, interpreted(graph, [x])


def test_it_is_the_default():
    assert bittrue.Simulator(small_net(), noise(1, 3, 8, 8)).engine == "native"


@pytest.mark.parametrize("name", CASES)
def test_answers_of_the_chip(name):
    model, inputs, expected = CASES[name]()
    graph = capture(model, [x.shape[1:] for x in inputs]).graph
    assert not wrong_paths(graph, [x.astype(np.int8) for x in inputs], expected, threads=2)


def assert_equals_micro(content, folder, count=5):
    (folder / "net.tflite").write_bytes(content)
    graph, inputs = bittrue.load(folder / "net.tflite").graph, inputs_for(content, count)
    assert not wrong_paths(graph, inputs, on_micro(content, inputs), threads=2)
    return graph


@pytest.mark.parametrize("kind", OPERATORS)
def test_answers_of_tflite_micro(kind, tmp_path):
    for seed in range(4):
        assert_equals_micro(single_operator(kind, seed), tmp_path)
    assert_equals_micro(small_network(sorted(OPERATORS).index(kind)), tmp_path)


@pytest.mark.parametrize(
    "kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL", "PRELU", "MEAN"]
)
def test_ties_of_tflite_micro(kind, tmp_path):
    for seed in range(4):
        assert not lacked(assert_equals_micro(near_ties(kind, seed), tmp_path))


def sum_of_every_pair(kind, scales, zeros, activation):
    """A file that adds or subtracts its input and a constant, and an input with which each pair of bytes occurs."""
    maker, values = Maker(0), np.arange(-128, 128, dtype=np.int8)
    first = maker.input([1, 256, 1], scale=scales[0], zero=zeros[0])
    second = maker.tensor([256], scale=scales[1], zero=zeros[1], data=values)
    result = maker.tensor([1, 256, 256], scale=scales[2], zero=zeros[2])
    content = maker.content(maker.add(kind, [first, second], result, fusedActivationFunction=activation))
    return content, [values.reshape(1, 256, 1)]


@pytest.fixture
def formulas(monkeypatch):
    """What the engine's searches for a linear formula have found."""
    found, search = [], linear_sums.fitted

    def recording(*arguments, **options):
        found.append(search(*arguments, **options))
        return found[-1]

    monkeypatch.setattr(linear_sums, "fitted", recording)
    return found


@pytest.mark.parametrize("kind", ["ADD", "SUB"])
def test_most_sums_get_a_linear_formula_and_all_equal_tflite_micro(kind, formulas, tmp_path):
    rng = np.random.default_rng(0)
    for case in range(20):
        scales, zeros = 0.05 * 2 ** rng.uniform(-2, 2, 3), rng.integers(-128, 128, 3).tolist()
        content, inputs = sum_of_every_pair(kind, scales, zeros, activation=case % 2)
        (tmp_path / "net.tflite").write_bytes(content)
        assert not wrong_paths(bittrue.load(tmp_path / "net.tflite").graph, inputs, on_micro(content, inputs)), case
    assert np.mean([formula is not None for formula in formulas]) > 0.75


def test_a_sum_whose_ties_round_both_ways_gets_no_linear_formula(formulas, tmp_path):
    content, inputs = sum_of_every_pair("ADD", scales=(0.5, 0.5, 1.0), zeros=(0, 0, 0), activation=0)
    (tmp_path / "net.tflite").write_bytes(content)
    assert not wrong_paths(bittrue.load(tmp_path / "net.tflite").graph, inputs, on_micro(content, inputs))
    assert set(formulas) == {None}


@pytest.mark.parametrize("channels", [2, 8, 16, 31, 32, 33, 64, 100])
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (2, 1), (9, 1), (9, 2)])
def test_depthwise_layers_of_each_width_with_the_heaviest_weights(channels, taps, stride):
    rng = np.random.default_rng(channels)
    weight = rng.choice([-255, -128, 127, 255], (channels, 1, taps)).astype(np.int16)
    geometry = {"stride": (stride,), "padding": ((0, 0),), "dilation": (1,), "groups": channels}
    layer = ops.Conv(weight=weight, bias=None, weight_bits=8, rescale=ops.Rescale.from_shift(-4), **geometry)
    for width in (1, 7, 12):
        x = rng.choice([-128, 127, 3], (3, channels, (width - 1) * stride + taps)).astype(np.int8)
        windows = np.lib.stride_tricks.sliding_window_view(x, taps, axis=2)[:, :, ::stride]
        sums = (windows * weight.astype(np.int64)).sum(axis=3)
        graph = chain(x.shape[1:], layer)
        assert not lacked(graph)
        assert not wrong_paths(graph, [x], [((sums + 2**10) >> 11).clip(-128, 127)]), width


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernels_that_round_in_floating_point(kernel):
    for seed in range(30):
        graph, batch, expected = kernel_case(kernel, seed)
        assert not lacked(graph), seed
        assert not wrong_paths(graph, batch, expected), seed


@pytest.mark.parametrize("length", [1, 15, 16, 17, 31, 32, 33, 100])
def test_every_entry_of_a_table_at_every_position(length):
    values, x = noise(256), (np.arange(256)[:, None] + np.arange(length)).astype(np.int8)[None]
    assert not wrong_paths(chain(x.shape[1:], ops.Table(values, -128)), [x], [values[x.astype(int) + 128]])


@pytest.mark.parametrize("columns", [1, 7, 32, 75])
def test_products_of_two_matrices_of_activations(columns):
    a, b = noise(3, 2, 1, 40), noise(3, 1, columns, 40)
    builder = GraphBuilder([ops.Value(x.shape[1:]) for x in (a, b)])
    terms = builder.add(ops.Elementwise("mul", (-128, 5), broadcasts=True), [input_name(0), input_name(1)])
    rescale = ops.Rescale(ops.Multiplier.in_float32(2.0**-11), output_zero=3, clamp=ops.INT8_RANGE)
    graph = builder.finish([Output(builder.add(rescale, [builder.add(ops.Reduce((2,)), [terms])]))])
    sums = (a[:, :, 0] + 128.0) @ (b[:, 0] - 5.0).swapaxes(1, 2)
    assert not lacked(graph)
    assert not wrong_paths(graph, [a, b], [(np.rint(sums / 2**11) + 3).clip(-128, 127)[..., None]])


@pytest.mark.parametrize("factor", [2.0**14, 2.0**15, 2.0**16, 2.0**17, 2.0**21])
def test_products_too_large_to_round_still_saturate(factor):
    rescale = ops.Rescale(ops.Multiplier.in_float32(factor), output_zero=5, clamp=ops.INT8_RANGE)
    graph = chain((1,), ops.Linear(weight=np.int8([[1]]), bias=None, weight_bits=8, rescale=rescale))
    x = np.arange(-128, 128, dtype=np.int8)[:, None]
    assert not wrong_paths(graph, [x], [np.select([x < 0, x > 0], [-128, 127], 5)])


@pytest.mark.parametrize("path", sorted((SHARED / "int8").glob("*.tflite")), ids=lambda path: path.stem)
def test_public_int8_files(path, tmp_path):
    assert not lacked(assert_equals_micro(path.read_bytes(), tmp_path, count=3))


@pytest.mark.parametrize("path", sorted((DATA / "onnx-quantized").glob("*.onnx")), ids=lambda path: path.stem)
def test_quantized_onnx_files(path):
    graph = bittrue.load(path).graph
    x = [np.random.default_rng(0).standard_normal((27, *value.shape), np.float32) for value in graph.inputs.values()]
    assert not lacked(graph)
    assert not wrong_paths(graph, x, interpreted(graph, x), threads=2)


@needs_shared
@pytest.mark.parametrize("name", NETWORKS)
def test_real_networks_at_any_batch_size_and_thread_count(name):
    model, expected = network(name)
    captured = capture(model, [expected["input"].shape[1:]])
    assert not lacked(captured.graph)
    for path, threads in [*((path, 2) for path in paths.supported()), ("", 1), ("", 5), ("", 1000)]:
        with on_path(path):
            simulator = bittrue.Simulator(captured, threads=threads)
        for rows in ([], [1], [0, 1, 2]):
            assert_same(simulator.run(expected["input"][rows]), [y[rows] for y in outputs_of(expected)])


@pytest.mark.parametrize("first", range(0, 1200, 300))
def test_random_graphs(first):
    wrong, counts = try_seeds(range(first, first + 300))
    assert not wrong
    assert {name for where, name in counts if where == "native"} >= {op.__name__ for op in RULES}
    assert any(where == "interpreter" for where, _ in counts)


def test_without_the_split_of_weights_only_the_paths_that_add_pairs_are_wrong(monkeypatch):
    graph = chain((4, 4, 4), replace(conv(4, 8, weight=-128), rescale=None))
    x = [np.stack([np.full((4, 4, 4), end, np.int8) for end in (127, -128)])]
    assert not wrong_paths(graph, x, interpreted(graph, x))
    monkeypatch.setattr(products, "_widening_pays", lambda *_: False)
    monkeypatch.setattr(pair_sums, "_split_taps", lambda blocks, is_split: blocks)
    assert wrong_paths(graph, x, interpreted(graph, x)) == [x.name for x in paths.supported().values() if x.adds_pairs]


@pytest.mark.parametrize("ends", [(-128, 127), (-255, 0), (0, 255)])
@pytest.mark.parametrize("widens", [False, True])
def test_the_heaviest_weights_on_bytes_and_on_widened_inputs(ends, widens, monkeypatch):
    monkeypatch.setattr(products, "_widening_pays", lambda *arguments: widens and arguments[-1].widens)
    weight = np.random.default_rng(0).choice(ends, (19, 203))
    x = np.vstack([np.where(weight == ends[1], 127, -128), np.where(weight == ends[1], -128, 127)])
    stored = weight.astype(np.int8 if ends == ops.INT8_RANGE else np.int16)
    graph = chain(x.shape, ops.Linear(weight=stored, bias=None, weight_bits=8, rescale=None))
    assert not lacked(graph)
    assert not wrong_paths(graph, [x[None].astype(np.int8)], [x[None] @ weight.T])


@pytest.mark.parametrize("weight", [1, 8, 9, 16, 43, 44, -43, -44, 64, 127, -128])
@pytest.mark.parametrize("low", [0, -128])
def test_runs_of_taps_at_the_limit_of_16_bits(weight, low):
    layer = ops.Linear(weight=np.full((9, 400), weight, np.int8), bias=None, weight_bits=8, rescale=None)
    x = [np.stack([np.full(400, end, np.int8) for end in (127, -128, 0)])]
    expected = np.array([[127], [low], [0]]).repeat(9, 1) * 400 * weight
    assert not wrong_paths(chain((400,), ops.Clamp(low, 127), layer), x, [expected])


@pytest.mark.parametrize(("least", "most"), [(-20, 20), (-5, 40), (-40, 0), (43, 43), (-128, 127)])
@pytest.mark.parametrize("low", [0, -128])
def test_the_inputs_that_drive_each_run_to_its_ends(least, most, low):
    weight = np.random.default_rng(most).integers(least, most + 1, (19, 203))
    weight[:, 40:] >>= 2 * (least == -128)  # runs, beside pairs that must be split
    x = np.vstack([np.where(weight > 0, 127, low), np.where(weight > 0, low, 127)])
    layer = ops.Linear(weight=weight.astype(np.int8), bias=None, weight_bits=8, rescale=None)
    assert not wrong_paths(chain((203,), ops.Clamp(low, 127), layer), [x.astype(np.int8)], [x @ weight.T])


def test_a_wide_layer_keeps_its_type_when_unused_channels_are_left_out():
    plain = {"weight_bits": 8, "stride": (1,), "padding": ((0, 0),), "dilation": (1,)}
    first = ops.Conv(weight=np.int8([[[1]], [[127]]]), bias=None, rescale=ops.Rescale.from_shift(0), **plain)
    last = ops.Conv(weight=np.int8([[[100], [0]]]), bias=None, rescale=None, **plain)
    x, y = np.int8([[[127, -128, 0]]]), np.empty((1, 1, 3), np.int32)
    assert NativeBackend(chain((1, 3), first, last), 1).run_into([x], [y])
    assert y.tolist() == [[[100, -100, 0]]]


@pytest.mark.parametrize(
    "back", [ops.Take(2, (0, 1, 2, 3)), ops.Take(2, (1, 2, 3, 4)), ops.Take(2, (2, 3, 4, 5)), ops.Reshape((3, 3, 4))]
)
def test_a_padded_tensor_that_regains_its_size_is_padded_anew(back):
    pad = ops.Pad(((0, 0), (0, 0), (1, 1)))
    for first in (conv(3, 3), ops.Clamp(-100, 100)):
        graph, x = chain((3, 2, 4), first, pad, back, pad, conv(3, 2)), [noise(2, 3, 2, 4)]
        assert not wrong_paths(graph, x, interpreted(graph, x))


def test_tensors_without_axes():
    graph = chain((3,), ops.Take(0, (1,)), ops.Reshape(()), ops.Clamp(-5, 5), ops.Reshape((1,)), ops.Clamp(0, 9))
    assert not wrong_paths(graph, [np.int8([[9, 7, 1], [9, -7, 1]])], [np.array([[5], [0]])])
    assert not wrong_paths(chain((3,), ops.Take(0, (1,)), ops.Reshape(())), [np.int8([[9, 7, 1]])], [np.array([7])])


def test_sums_past_32_bits_are_left_to_the_interpreter():
    wide = ops.Linear(weight=np.full((1, 140_000), -128, np.int8), bias=None, weight_bits=8, rescale=None)
    graph, x = chain((140_000,), ops.Clamp(-128, 0), wide), [np.full((1, 140_000), -128, np.int8)]
    assert lacked(graph) == [ops.Linear]
    assert not wrong_paths(graph, x, [np.array([[140_000 * 2**14]])])


@pytest.mark.parametrize("area", [255, 4097, 2**16 - 1, 2**16])
@pytest.mark.parametrize("rounding", [False, True])
def test_large_averages_at_each_boundary(area, rounding):
    sums = np.add.outer(np.array([-128, -127, -65, -1, 0, 64, 126]) * area, [0, 1, area // 2, area // 2 + 1, area - 1])
    x = ((sums.reshape(-1, 1) + np.arange(area)) // area).astype(np.int8)[None]
    expected = np.sign(sums) * ((2 * np.abs(sums) + area * rounding) // (2 * area))
    graph = chain(x.shape[1:], ops.Pool("avg", (area,), (1,), (1,), rounding))
    assert not lacked(graph)
    assert not wrong_paths(graph, [x], [expected.reshape(1, -1, 1)])


FORMS = {
    "float32": lambda x: x.astype(np.float32),
    "int64": lambda x: x.astype(np.int64),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f4"),
    "explicitly little-endian": lambda x: x.astype(np.dtype("f4").newbyteorder("<")),
    "column-major": lambda x: np.asfortranarray(x, np.float32),
    "strided": lambda x: x.repeat(2, -1)[..., ::2],
    "unaligned": lambda x: np.frombuffer(b"." + x.astype(np.float32).tobytes(), np.float32, offset=1).reshape(x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), np.int8).reshape(x.shape),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 7])
def test_inputs_in_any_form(form, count):
    model, x, expected = busy()
    assert_same(bittrue.Simulator(model, threads=2).run(FORMS[form](x[:count])), [expected[0][:count]])


@pytest.mark.parametrize("value", [0.5, 128, -129, np.nan, np.inf, -1e30, 1e-40])
@pytest.mark.parametrize("path", paths.supported())
def test_one_bad_value_is_refused(value, path):
    model, x, expected = busy()
    with on_path(path):
        simulator = bittrue.Simulator(model, threads=2)
    for at in (0, x.size // 2, -1):
        bad = x.astype(np.float32)
        bad.flat[at] = value
        with pytest.raises(bittrue.BittrueError, match="the input holds"):
            simulator.run(bad)
    assert_same(simulator.run(x), expected)


def test_a_float_input_must_be_finite():
    quantize = ops.Quantize(scale=0.5, zero_point=3)
    simulator = bittrue.Simulator(Model.of(chain(ops.Value((5,), dtype="float32"), quantize), TFLITE_MICRO))
    x = np.array([[0.25, -0.25, 0.24999999, 3e38, -3e38]], np.float32)
    assert_same(simulator.run(x), [np.array([[4, 2, 3, 127, -128]])])
    for value in (np.nan, -np.inf):
        with pytest.raises(bittrue.BittrueError, match="NaN or infinity"):
            simulator.run(x * np.array([1, value, 1, 1, 1], np.float32))


def test_threads_share_a_simulator():
    model, x, expected = busy()
    simulator = bittrue.Simulator(model, threads=3)
    with ThreadPoolExecutor(4) as pool:
        for count, found in enumerate(pool.map(lambda count: simulator.run(x[: count % 8]), range(80))):
            assert_same(found, [expected[0][: count % 8]])


def test_a_copy_outlives_the_simulator():
    model, x, expected = busy()
    for duplicate in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        assert_same(duplicate(bittrue.Simulator(model)).run(x), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads as Linux lists them")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("count", [1, 7], ids=["layers", "batch"])
def test_a_forked_process_gets_threads_of_its_own(count):
    model, x, expected = busy()
    simulator, done = bittrue.Simulator(model, threads=3), threading.Event()

    def keep_the_pool_busy():
        while not done.is_set():
            simulator.run(x)

    with ThreadPoolExecutor() as pool:
        pool.submit(keep_the_pool_busy)
        simulator.run(x)
        if not (child := os.fork()):
            try:
                signal.alarm(60)
                is_equal = np.array_equal(simulator.run(x[:count])[0], expected[0][:count])
                os._exit(is_equal * len(os.listdir("/proc/self/task")))  # noqa: PTH208
            finally:
                os._exit(0)
        done.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@pytest.mark.parametrize(("count", "threads"), [(1, 1), (1, 2), (2, 2)])
def test_other_threads_run_meanwhile_and_can_interrupt_it(count, threads):
    """The work would take minutes, and the signal comes from a thread that needs the GIL."""
    layer = replace(conv(256, 256), weight=noise(256, 256, 15, 15), padding=((7, 7), (7, 7)))
    with on_path("portable"):
        backend = NativeBackend(chain((256, 256, 256), layer), threads)
    y = np.full((count, 256, 256, 256), np.nan, np.float32)
    x, timer = noise(*y.shape), threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        backend.run_into([x], [y])
    signal.signal(signal.SIGINT, before)
    assert np.isnan(y).all()
    model, x, expected = busy()
    assert_same(bittrue.Simulator(model, threads=2).run(x), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.int64])
def test_memory_does_not_grow_with_the_batch(dtype):
    model = Model.of(chain((3, 32, 32), conv(3, 16), ops.Pool("max", (32, 32), (1, 1), (1, 1))), MAX78002)

    def peak(count):
        x, simulator = np.zeros((count, 3, 32, 32), dtype), bittrue.Simulator(model, threads=2)
        tracemalloc.start()
        (y,) = simulator.run(x)
        found = tracemalloc.get_traced_memory()[1] - y.nbytes
        tracemalloc.stop()
        return found

    assert peak(3000) < 1.2 * peak(750)


def test_the_setting_and_the_version(cli, monkeypatch):
    assert cli("--version").out.splitlines()[1] == f"engine native, path {paths.chosen().name}"
    monkeypatch.setenv(paths.SETTING, "Portable")
    assert cli("--version").out.splitlines()[1] == "engine native, path portable"
    monkeypatch.setenv(paths.SETTING, "sve")
    with pytest.raises(bittrue.BittrueError, match="BITTRUE_NATIVE_PATH is 'sve', and this CPU has .*portable"):
        bittrue.Simulator(busy()[0])


def test_where_it_is_not_built(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(paths, "kernels", None)
    model, x = small_net(), noise(2, 3, 8, 8)
    assert "engine onnxruntime" in cli("--version").out
    assert bittrue.Simulator(model, x).engine == "onnxruntime"
    with pytest.raises(bittrue.BittrueError, match="not built. Install GCC or Clang"):
        bittrue.Simulator(model, x, "native")
    result = bittrue.compare(model, x)
    assert result and "Not compared: engine native" in str(result)
    bittrue.golden.record(model, x, tmp_path / "set")
    assert bittrue.golden.check(tmp_path / "set", model=model)


def test_comparisons_and_golden_checks_notice_a_wrong_engine(monkeypatch, tmp_path):
    model, x = small_net(), noise(2, 3, 8, 8)
    bittrue.golden.record(model, x, tmp_path / "set")
    monkeypatch.setitem(
        RULES, ops.Pool, lambda build, node, op, rule=RULES[ops.Pool]: rule(build, node, replace(op, kind="max"))
    )
    for result in (bittrue.compare(model, x), *bittrue.golden.check(tmp_path / "set", model=model).sets.values()):
        assert [check.name for check in result.checks if not check] == ["engine native"]
