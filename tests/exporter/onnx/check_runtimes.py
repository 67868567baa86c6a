"""The table of runtimes in docs/export.md. `make test-runtimes` installs them and runs this; `make test` does not."""

import functools

import cv2
import numpy as np
import onnx
import openvino
import pytest

from bittrue.graph import ops
from bittrue.layers.capture.captured import capture

from helpers.export_cases import GROUPS, are_equal, exported, has_grouped_transposed_conv, reference_evaluator

CASES = {name: make for group in GROUPS.values() for name, make in group.items()}
OPENVINO_SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "LP_TRANSFORMS_MODE": "NO", "INFERENCE_NUM_THREADS": 1}
core = functools.cache(openvino.Core)
cv2.setNumThreads(1)  # the cases are too small to gain from more


def in_reference(content, feed):
    return reference_evaluator(onnx.load_from_string(content)).run(None, feed)


def in_openvino(content, feed):
    compiled = core().compile_model(core().read_model(content), "CPU", OPENVINO_SETTINGS)
    results = compiled(feed)
    return [results[port] for port in compiled.outputs]


def in_opencv(content, feed):
    net = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
    net.enableWinograd(False)
    for name, x in feed.items():
        net.setInput(x, name)
    return net.forward([output.name for output in onnx.load_from_string(content).graph.output])


def has_wide_sums_past_float32(graph):
    """OpenVINO computes int32 and float64 in float32."""
    return any(node.value.magnitude > 2**24 for node in graph.nodes)


def has_one_channel_padded_past_its_kernel(graph):
    """OpenVINO's float convolution for AVX2 gets these wrong, differently from run to run."""
    convolutions = [node.op for node in graph.nodes if isinstance(node.op, ops.Conv)]
    single = [op for op in convolutions if op.weight.shape[:-2] == (1, 1)]
    return any(max(pads) > size for op in single for pads, size in zip(op.padding, op.kernel))


def has_groups_that_widen(graph):
    """OpenCV's QLinearConv gets some of these wrong."""
    convolutions = [node.op for node in graph.nodes if isinstance(node.op, ops.Convolution)]
    return any(op.groups > 1 and len(op.weight) > op.groups * op.weight.shape[1] for op in convolutions)


# What the table excepts.
GAPS = {
    (in_reference, "full"): [has_grouped_transposed_conv],
    (in_reference, "simplified"): [has_grouped_transposed_conv],
    (in_openvino, "full"): [has_wide_sums_past_float32, has_one_channel_padded_past_its_kernel],
    (in_openvino, "integer"): [has_wide_sums_past_float32],
    (in_opencv, "integer"): [has_groups_that_widen],
}


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    model, inputs, expected = CASES[request.param]()
    export = functools.cache(functools.partial(exported, model, inputs, folder=tmp_path_factory.mktemp("case")))
    return capture(model, [x.shape[1:] for x in inputs]).graph, export, expected


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # the evaluator's MaxPool pads by nothing
@pytest.mark.parametrize("mode", ["full", "integer", "simplified"])
@pytest.mark.parametrize("run", [in_reference, in_openvino, in_opencv])
@pytest.mark.parametrize("case", CASES, indirect=True)
def test_a_file_is_exact_or_if_simplified_runs(case, run, mode, request):
    graph, export, expected = case
    file = export(mode)
    for gap in GAPS.get((run, mode), []):
        request.applymarker(pytest.mark.xfail(gap(graph), reason=gap.__doc__))
    found = run(*file)
    if mode == "simplified":
        assert [y.shape for y in found] == [y.shape for y in expected]
        assert all(np.isfinite(y).all() for y in found)
    else:
        assert are_equal(found, expected)
