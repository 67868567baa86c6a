"""Refuses a sensor's integers, such as pixels, for a model that does not say how they become its input.

This is about a TFLite or ONNX file that `convert` did not write. It states its input's type and scale, but not whether
its float model took a pixel as 0..255, 0..1 or -1..1. The values cannot tell either: a dark image fits into int8.
"""

import numpy as np

from bittrue.files import InputError
from bittrue.files.forms import BY_DATASET, Recording
from bittrue.files.samples import InputFiles
from bittrue.files.stored import StoredArray
from bittrue.graph.model import Model


def _is_doubtful(array: StoredArray, input_type: str) -> bool:
    if array.dtype.name == input_type or array.dtype.kind == "f":
        return False
    return isinstance(array.form, Recording) or (array.dtype == np.uint8 and input_type == "int8")


def _remedy(array: StoredArray, input_type: str) -> str:
    if input_type == "float32":
        return "Pass --input-range real if it takes these very numbers."
    subtracting = "--input-range uint8 to subtract 128, " if array.dtype == np.uint8 and input_type == "int8" else ""
    return (
        f"Pass {subtracting}--input-range chip to take them as they are, or --input-range real to quantize these very "
        "numbers with the input's scale."
    )


def require_stated_range(model: Model, files: InputFiles) -> None:
    if model.conversion is not None or files.input_range is not None or not model.input_types:
        return
    files.count(model.input_shapes)  # reports a wrong shape first
    for array, input_type in zip(files.arrays, model.input_types):
        if _is_doubtful(array, input_type):
            raise InputError(
                f"{array}: holds {array.dtype.name}, and the model takes {input_type}. {_remedy(array, input_type)} "
                f"If they are to be scaled first, as by x / 255, do that {BY_DATASET}."
            )
