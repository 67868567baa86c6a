"""Moves a scale in its last bits, so that a multiplier gives the same results in float32 and in float64.

The two precisions disagree only where a product lies within about one part in ten million of a rounding tie. A scale
that is larger by a few such parts takes the product away from the tie, and adds no noise that can be measured.
"""

import numpy as np

from bittrue.files.tflite.model import Network, Operator, Tensor

_FIXED_SCALES = (1 / 256, 1 / 128, 1 / 16)  # the kernels demand these of the results of LOGISTIC, SOFTMAX and the like
_FACTOR = 1 + 2**-20


def _enlarge(tensor: Tensor) -> None:
    tensor.scales = (tensor.scales * _FACTOR).astype(np.float32).astype(np.float64)


def move_a_scale(network: Network, operator: Operator) -> None:
    """Enlarge one of the scales that the operator's multiplier is made of."""
    if operator.kind == "FULLY_CONNECTED":
        for parameter in operator.inputs[1:]:  # the weights, and the bias, whose scale is proportional to theirs
            if parameter is not None:
                _enlarge(parameter)
        return
    candidates = [tensor.scale for tensor in (*operator.outputs, *operator.inputs) if tensor is not None]
    scale = next((scale for scale in candidates if scale not in _FIXED_SCALES), None)
    # Operators that only move values need one scale on both sides, so all tensors with this scale are changed.
    for tensor in network.tensors:
        if tensor.dtype == "int8" and len(tensor.scales) == 1 and tensor.scale == scale:
            _enlarge(tensor)
