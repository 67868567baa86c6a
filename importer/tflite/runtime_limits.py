"""The operators that tflite-micro refuses although it has their kind and types. No board runs a file with one.

A CONCATENATION of more than ten parts is such an operator too. It is only a hazard, since stored golden sets have it.
"""

from bittrue.files.tflite.model import Operator

_MOST_AXES = {"PAD": 5, "PADV2": 5, "SLICE": 5, "TRANSPOSE": 5, "STRIDED_SLICE": 4}
_SCALE_DIFFERENCE = 1e-6  # that a pooling kernel overlooks


def why_refused(operator: Operator) -> str | None:
    first = next((tensor for tensor in operator.inputs if tensor is not None), None)
    if first is None:
        return None
    result = operator.outputs[0]
    most_axes = _MOST_AXES.get(operator.kind)
    if most_axes is not None and len(first.shape) > most_axes:
        return f"tflite-micro refuses it on more than {most_axes} axes. Merge some with a RESHAPE"
    if operator.kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D") and first.scale and result.scale:
        keeps_quantization = (
            abs(first.scale - result.scale) <= _SCALE_DIFFERENCE and first.zero_point == result.zero_point
        )
        if not keeps_quantization:
            return "tflite-micro refuses it unless its result has its operand's scale and zero point. Add a QUANTIZE"
    return None
