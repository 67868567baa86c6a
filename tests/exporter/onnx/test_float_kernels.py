"""The exact forms of ONNX Runtime's kernels, against the interpreter."""

import numpy as np
import onnx
import pytest

from bittrue.exporter.onnx.integer import float_sums, writer
from bittrue.files import onnx_metadata, onnx_sessions
from bittrue.graph import in_onnx, interpreter, ops, serialize
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Output

from helpers.float_kernels import KERNELS, every_pair, kernel_case


@pytest.mark.parametrize(
    "options", [{}, {"float_kernels": False}, {"float_sums": True, "float_kernels": False}], ids=str
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_equals_the_interpreter(kernel, options):
    for seed in range(15):
        graph, batch, (expected,) = kernel_case(kernel, seed)
        file = writer.build(graph, **options)
        onnx.checker.check_model(file, full_check=True)
        feed = {f"input{index}": x for index, x in enumerate(batch)}
        for optimize in (False, True):
            (found,) = onnx_sessions.session(file, 1, optimize).run(None, feed)
            assert np.array_equal(found, expected), (seed, optimize)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_packed_graph_is_read_back_as_it_was(kernel):
    for seed in range(0, 15, 2):
        graph = kernel_case(kernel, seed)[0]
        file = writer.build(graph)
        in_onnx.embed(file, graph, packed=True)
        read_back, _ = in_onnx.extract(file)
        assert all(serialize.are_equal(a.op, b.op) for a, b in zip(graph.nodes, read_back.nodes, strict=True))
        assert read_back.values == graph.values


@pytest.mark.parametrize("seed", [0, 1])
def test_weights_of_four_bits_take_four_bits(seed):
    graph = kernel_case("four_bits", seed)[0]
    file = writer.build(graph)
    in_onnx.embed(file, graph, packed=True)
    assert max(len(tensor.raw_data) for tensor in file.graph.initializer) == graph.nodes[0].op.weight.size // 2
    assert len(onnx_metadata.properties(file)["graph"]) < 1000


@pytest.mark.parametrize(
    ("kernel", "seeds", "operator"),
    [
        ("add", (0, 1, 3, 4, 6, 7), "Sum"),
        ("conv", range(15), "QLinearConv"),
        ("matrix_product", range(6), "MatMulInteger"),
        ("requantize", (0, 1, 3, 6), "QLinearConv"),
        ("table_of_two", (0, 1, 2), "Sum"),
        ("table_of_two", (3,), "GatherElements"),
    ],
)
def test_the_fast_forms_are_taken(kernel, seeds, operator):
    for seed in seeds:
        graph = kernel_case(kernel, seed)[0]
        has_several_zero_points = kernel == "conv" and np.ptp(graph.nodes[0].op.weight.astype(int)) > 255
        operators = [node.op_type for node in writer.build(graph).graph.node]
        assert (operator in operators) != has_several_zero_points, seed


def test_a_sum_that_float64_rounds_wrongly_is_looked_up():
    """For u(a) = 3 the product lies halfway between two float32 numbers, and the offset is lost in float64."""
    factor = next(
        np.float32(tie / 3 + nudge)
        for tie in np.arange(64.5, 128, 2)
        for nudge in np.arange(-4, 5) * 2.0**-19
        if float(np.float32(tie / 3 + nudge)) * 3 == tie + 2.0**-18
    )
    op = ops.FloatSum((float(factor), 0.0), 2.0**-80)
    builder = GraphBuilder([ops.Value((2, 128, 128), scale=1.0)] * 2)
    graph = builder.finish([Output(builder.add(op, list(builder.values)))])
    file = writer.build(graph)
    assert "Gather" in [node.op_type for node in file.graph.node]
    first, second = every_pair()
    (found,) = onnx_sessions.session(file, 1).run(None, {"input0": first, "input1": second})
    assert np.array_equal(found, interpreter.evaluate(op, first.astype(np.int64), second.astype(np.int64)))


def test_a_fused_multiply_add_rounds_once():
    """3 * (1 + 2**-23) lies halfway between two float32 numbers, and float64 loses the addend that decides."""
    found = float_sums.multiply_add(3, 1 + 2.0**-23, [-(2.0**-80), 2.0**-80])
    assert found.tolist() == [3 + 2.0**-22, 3 + 2.0**-21]
