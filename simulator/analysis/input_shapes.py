"""The input shapes that a model may be opened with, given the files that it is to run on.

A model file or a description does not state its input's shape, so that comes from the data. `files/samples.py` lists
the shapes that a file can stand for. This module adds what is particular to a model that `convert` made.

Such a model has a `Coding`, and takes two kinds of data. *Real* data is the float model's input, in that model's shape.
*Encoded* data is the int8 tensor that the coding's `encode` makes of it, which may have another shape.
"""

import math
from collections.abc import Sequence

import numpy as np

from bittrue.files import InputError, place, samples, values
from bittrue.files.samples import Belief, InputFiles, Shapes
from bittrue.graph.coding import Coding

_LARGEST_SINGLE_INPUT = 2**23  # values; a larger file is a batch, and is not tried on `encode` as one input


def _is_worth_trying(shapes: Shapes, files: InputFiles, coding: Coding) -> bool:
    if coding.shapes is not None:
        return shapes == coding.shapes
    is_whole_file = shapes[0] == files.arrays[0].shape
    return not is_whole_file or math.prod(shapes[0]) <= _LARGEST_SINGLE_INPUT


def encoded_shapes(files: InputFiles, coding: Coding, required: bool = True) -> dict[Shapes, Shapes]:
    """For each way to read the files as the float model's inputs, the shapes that `encode` makes of them.

    If `required`, real data that `encode` takes in no shape is an error.
    """
    encoded_by_real = {}
    errors = []
    for shapes in files.possible_shapes(batched_first=True):
        if not _is_worth_trying(shapes, files, coding):
            continue
        zeros = [np.zeros((1, *shape), np.float32) for shape in shapes]
        try:
            encoded_by_real[shapes] = values.shapes_of(coding.encoded(zeros))
        except InputError as error:
            errors.append(error)
    if required and errors and not encoded_by_real and files.is_certainly_real:
        with place(files.arrays[0]):
            raise errors[0]
    return encoded_by_real


def _chip_shapes(files: InputFiles, coding: Coding) -> list[Shapes]:
    """The input shapes that a converted model may have, if it is to take these files."""
    if_real = list(encoded_shapes(files, coding).values())
    if files.is_certainly_real:
        return if_real
    if_encoded = files.possible_shapes(batched_first=True)
    return list(dict.fromkeys([*if_real, *if_encoded]))


def possible_shapes(
    named: Sequence[str], inputs: InputFiles | None, sample: InputFiles | None, coding: Coding | None
) -> tuple[list[Shapes], Belief]:
    """The input shapes to open a model with, the likeliest first.

    The second result says how sure they are. `named` has the texts of --input-shape. If there are both `inputs` and a
    `sample`, the shapes come from the inputs, and the sample only narrows the choice.
    """
    as_stored, belief = samples.possible_shapes(named, inputs, sample)
    files = inputs or sample
    if files is None or coding is None:
        return as_stored, belief
    if coding.encoding is not None:  # the model is opened with the shapes that this states
        are_signed_integers = all(array.dtype.kind == "i" and array.form is None for array in files.arrays)
        may_have_other_size = files.input_range in ("chip", "unit") or (not files.input_range and are_signed_integers)
        if not (named or may_have_other_size or files.fit(coding.encoding.encoded_shapes)):
            files.count(coding.encoding.shapes)  # raises for any other shape, with a hint at the layout
        return as_stored, belief
    if files.input_range not in (None, "real"):
        return as_stored, belief

    if named:  # the shape may be the chip's or the float model's
        encoded = encoded_shapes(files, coding).get(as_stored[0])
        if encoded is None:
            return as_stored, belief
        return [encoded, *as_stored], belief
    possible = _chip_shapes(files, coding)
    if inputs is None or sample is None:
        return possible, belief
    sample_if_real = encoded_shapes(sample, coding, required=False).values()
    sample_if_encoded = sample.in_layout("chw").possible_shapes()
    return samples.narrowed(possible, [*sample_if_real, *sample_if_encoded])
