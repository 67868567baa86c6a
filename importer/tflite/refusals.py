"""Says what kind of file it is, when a TFLite file has operators that cannot be read. The remedy depends on that."""

from collections.abc import Sequence

from bittrue.files import UnsupportedError
from bittrue.files.tflite.model import Network, Operator

_MOST_LISTED = 200  # refused operators in one message
_FLOATS = ("float16", "float32", "float64")
_QUANTIZED = ("int4", "int8", "uint8", "int16")
_WITH_WEIGHTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
# A part of the name of the custom operator that each compiler puts in place of the network, in lower case.
_NPUS = {"ethos-u": "an Ethos-U", "edgetpu": "an Edge TPU", "neutron": "NXP's Neutron", "vsi-npu": "a Vivante NPU"}
_CONVERT = "Quantize it fully, with bittrue convert FILE --device tflite-micro --calibration X.npy -o DIR."


def _types(operator: Operator, constant: bool) -> set[str]:
    operands = [tensor for tensor in operator.inputs if tensor is not None]
    return {tensor.dtype for tensor in operands if (tensor.data is not None) == constant}


def _diagnosis(network: Network, refused: Sequence[Operator]) -> tuple[str, str]:
    """What is true of the file, and what to do about it."""
    custom_names = [operator.kind.lower() for operator in refused if operator.kind.startswith("CUSTOM")]
    for mark, npu in _NPUS.items():
        if any(mark in name for name in custom_names):
            return (
                f"was compiled for {npu}, whose arithmetic is not simulated",
                "Give the file from before that compiler.",
            )

    with_weights = [operator for operator in refused if operator.kind in _WITH_WEIGHTS]
    if any(_types(x, constant=False) & {*_FLOATS} and _types(x, constant=True) & {*_QUANTIZED} for x in with_weights):
        return (
            "is hybrid: its weights are quantized and its activations are not, so it has no exact answer",
            _CONVERT,
        )
    computed_types = {tensor.dtype for operator in network.operators for tensor in operator.outputs}
    if computed_types & {*_FLOATS} and not computed_types & {*_QUANTIZED}:
        return (
            "is a float model, which has no exact answer",
            _CONVERT,
        )
    if any("uint8" in _types(operator, constant=False) for operator in with_weights):
        return (
            "has the uint8 quantization of TensorFlow 1, which tflite-micro no longer runs",
            "Quantize the float model again, to int8.",
        )
    if all(_types(x, constant=False) & {*_FLOATS} and x.kind != "QUANTIZE" for x in refused):
        return (
            "has float operators that are no tail that bittrue can run, so it has no exact answer",
            "Replace them with operators that have an integer kernel, or cut the model ahead of them.",
        )
    return (
        "has operators that bittrue lacks, or that tflite-micro does not take in this form",
        "Replace them with operators from the table in docs/tflite-micro.md, or cut the model ahead of them.",
    )


def unreadable(network: Network, refused: Sequence[Operator], lines: Sequence[str]) -> UnsupportedError:
    """`lines` has the place and the cause for each refused operator."""
    diagnosis, remedy = _diagnosis(network, refused)
    listed = [f"\n  {line}" for line in lines[:_MOST_LISTED]]
    if len(lines) > _MOST_LISTED:
        listed.append(f"\n  and {len(lines) - _MOST_LISTED} more")
    return UnsupportedError(f"{diagnosis}:{''.join(listed)}\n{remedy}")
