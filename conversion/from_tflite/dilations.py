"""Putting dilated convolutions together again.

TensorFlow writes one as SPACE_TO_BATCH_ND, a plain convolution of the pieces, and BATCH_TO_SPACE_ND. That is a PAD, the
dilated convolution and a SLICE. For a sequence, reshapes to an image of one row and back stand around the convolution.
"""

import math
from dataclasses import replace

import numpy as np

from bittrue.files.tflite.model import Operator, Tensor
from bittrue.files.values import Shape

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")
_WITH_CONSTANTS = ("ADD", "MUL")  # a bias, or batch normalization


def _chain_from(start: Operator, operators: list[Operator], outputs: list[Tensor]) -> list[Operator] | None:
    """The operators from this SPACE_TO_BATCH_ND to its BATCH_TO_SPACE_ND, if they are one dilated convolution."""
    chain = [start]
    while chain[-1].kind != "BATCH_TO_SPACE_ND":
        result = chain[-1].outputs[0]
        readers = [operator for operator in operators if result in operator.inputs]
        if len(readers) != 1 or result in outputs:
            return None
        (reader,) = readers
        reads_only_constants = all(tensor is None or tensor.data is not None for tensor in reader.inputs[1:])
        is_known = reader.kind in (*_CONVOLUTIONS, *_RESHAPES, *_WITH_CONSTANTS, "BATCH_TO_SPACE_ND")
        if not (is_known and reads_only_constants):
            return None
        chain.append(reader)
    convolutions = [operator for operator in chain if operator.kind in _CONVOLUTIONS]
    if len(convolutions) != 1 or (convolutions[0].options["strideH"], convolutions[0].options["strideW"]) != (1, 1):
        return None
    return chain


def _constant_operands(operator: Operator) -> list[np.ndarray]:
    return [tensor.values for tensor in operator.inputs[1:] if tensor is not None]


def _image_dilation(convolution: Operator, block: Shape) -> Shape:
    """A sequence lies along the image's rows, unless the image or the kernel has several of those."""
    if len(block) == 2:
        return block
    image, kernel = convolution.inputs[:2]
    assert image is not None and kernel is not None
    return (block[0], 1) if max(image.shape[1], kernel.shape[1]) > 1 else (1, block[0])


def _int32(name: str, values: np.ndarray) -> Tensor:
    return Tensor.constant(name, values.astype(np.int32))


def _as_dilated(chain: list[Operator]) -> list[Operator]:
    """The results within the chain are given their new shapes in place."""
    first, *middle, last = chain
    block_values, paddings = _constant_operands(first)
    block = tuple(block_values.tolist())
    (convolution,) = (operator for operator in middle if operator.kind in _CONVOLUTIONS)
    dilation = _image_dilation(convolution, block)
    for operator in (first, *middle):
        (result,) = operator.outputs
        pieces, *sizes, channels = result.shape
        factors = dilation if len(sizes) == 2 else block
        result.shape = (pieces // math.prod(block), *np.multiply(sizes, factors).tolist(), channels)

    options = dict(convolution.options)
    for name, factor in zip(("dilationHFactor", "dilationWFactor"), dilation):
        options[name] = options.get(name, 1) * factor
    middle[middle.index(convolution)] = replace(convolution, options=options)

    _, crops = _constant_operands(last)
    widths = _int32("paddings", np.pad(paddings, ((1, 1), (0, 0))))
    starts = _int32("begin", np.pad(crops[:, 0], 1))
    pad = Operator("PAD", (first.inputs[0], widths), first.outputs)
    crop = Operator("SLICE", (last.inputs[0], starts), last.outputs)
    return [pad, *middle, crop]


def with_dilations(operators: dict[int, Operator], outputs: list[Tensor]) -> dict[int, Operator]:
    """`operators` are those that depend on the inputs, by their index in the file. `outputs` are the file's."""
    listed = list(operators.values())
    replacements: dict[Operator, Operator] = {}
    for operator in listed:
        chain = _chain_from(operator, listed, outputs) if operator.kind == "SPACE_TO_BATCH_ND" else None
        if chain is not None:
            replacements |= zip(chain, _as_dilated(chain))
    return {index: replacements.get(operator, operator) for index, operator in operators.items()}
