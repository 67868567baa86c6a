"""The exact forms of ONNX Runtime's kernels, against the interpreter."""

import numpy as np
import onnx
import pytest

from bittrue.exporter.onnx.integer import float_sums, writer
from bittrue.files import onnx_sessions

from helpers.float_kernels import KERNELS, kernel_case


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


def test_a_fused_multiply_add_rounds_once():
    """3 * (1 + 2**-23) lies halfway between two float32 numbers, and float64 loses the addend that decides."""
    found = float_sums.multiply_add(3, 1 + 2.0**-23, [-(2.0**-80), 2.0**-80])
    assert found.tolist() == [3 + 2.0**-22, 3 + 2.0**-21]
