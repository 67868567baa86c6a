"""The files that have no exact answer, each refused in one error that says why, and what to do."""

from collections.abc import Iterable, Sequence

import onnx

from bittrue.files import UnsupportedError, listing
from bittrue.importer.onnx.quantized.qoperators import FLOAT_KINDS

_DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_QONNX = ("Quant", "IntQuant", "BipolarQuant", "FloatQuant", "Trunc", "MultiThreshold")
_MOST_LISTED = 12
_LONGEST_NAME = 80


def describe(index: int, node: onnx.NodeProto) -> str:
    """How a message refers to a node."""
    name = (node.name or (node.output[0] if node.output else ""))[:_LONGEST_NAME]
    return f"node {index} ({node.op_type} '{name}')"


def is_quantized(nodes: Sequence[onnx.NodeProto]) -> bool:
    return any(node.op_type in ("QuantizeLinear", "DequantizeLinear", *FLOAT_KINDS) for node in nodes)


def refuse_dynamic_quantization(nodes: Sequence[onnx.NodeProto]) -> None:
    dynamic = [describe(index, node) for index, node in enumerate(nodes) if node.op_type in _DYNAMIC]
    if dynamic:
        raise UnsupportedError(
            f"it has dynamic quantization, in {listing(dynamic, 3)}. Its scales come from the whole batch and its "
            "layers end in float, so it has no exact answer for one input. Quantize the float model statically, as "
            "with onnxruntime.quantization.quantize_static, or give that to bittrue convert."
        )


def refuse_qonnx(nodes: Sequence[onnx.NodeProto]) -> None:
    found = [describe(index, node) for index, node in enumerate(nodes) if node.domain and node.op_type in _QONNX]
    if found:
        raise UnsupportedError(
            f"it is a QONNX file, with {listing(found, 3)}. ONNX Runtime has no such operators, so nothing can check "
            "how they are read. Export the model as QCDQ, with brevitas.export.export_onnx_qcdq, or give the "
            "float model."
        )


def require_static_quantization(nodes: Sequence[onnx.NodeProto]) -> None:
    refuse_qonnx(nodes)
    refuse_dynamic_quantization(nodes)
    if not is_quantized(nodes):
        raise no_quantized_activations()
    for index, node in enumerate(nodes):
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise UnsupportedError(f"{describe(index, node)} has a subgraph. Export the model without control flow.")


def no_quantized_activations() -> UnsupportedError:
    return UnsupportedError(
        "it is a float model: none of its activations is quantized, so it has no exact answer. Quantize it with "
        "bittrue convert, or with onnxruntime.quantization.quantize_static. If it is an export whose metadata is "
        "gone, check it with bittrue compare MODEL --against FILE."
    )


def tail_along_the_batch() -> UnsupportedError:
    return UnsupportedError(
        "the float operators at its end work along the batch axis, or move it from the front, so an input has no "
        "result of its own. Export the model without them, or with a batch of 1."
    )


def float_layers(causes: Iterable[str]) -> UnsupportedError:
    lines = [f"  {cause}." for cause in dict.fromkeys(causes)]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more."]
    return UnsupportedError(
        "\n".join(
            [
                "it has float layers in mid-network. Their sums depend on the CPU, so it has no exact answer:",
                *lines,
                "Quantize those layers too, with 8-bit activations and any batch normalization folded, or give the "
                "file to bittrue convert with --calibration, which quantizes them.",
            ]
        )
    )
