"""Users' input values, checked or converted to the chip's bytes."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.files.errors import InputError, choose

Shape = tuple[int, ...]
LOWEST: int = -128  # of a byte
HIGHEST: int = 127
MAX_TENSOR_VALUES = 2**26  # of one weight, or of one input's tensor

Array = NDArray[Any]
Arrays = list[Array]
Int8Array = NDArray[np.int8]
Batch = tuple[Array, ...]  # an array for each input of the model
Types = tuple[str, ...] | None  # of a model's inputs, if it names them

RANGES = {"chip": (LOWEST, HIGHEST), "unit": (-1, 1), "uint8": (0, 255), "normalize": (0, 1)}


def as_array(values: Any) -> Array:
    if (torch := sys.modules.get("torch")) and isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"the input is no array ({error}). Give a tensor or an array, or a tuple of them.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"the input holds {array.dtype} rather than real numbers. Give a tensor or an array.")
    return array


def as_arrays(inputs: Any) -> Arrays:
    """A tuple stands for several inputs."""
    if isinstance(inputs, tuple) and not inputs:
        raise InputError("the input is an empty tuple. Give a batch for each of the model's inputs.")
    return [as_array(part) for part in (inputs if isinstance(inputs, tuple) else (inputs,))]


def _diagnose(low: float, high: float, whole: bool) -> str:
    if low >= 0 and high <= 1 and not whole:
        return (
            "It looks like an image in 0..1: pass --input-range normalize, which maps it as ai8x.normalize does, to "
            "round(256 * (x - 0.5)), clipped. If it went through that already, its range is unit."
        )
    if low >= -1 and high <= 1 and not whole:
        return "It looks like the training range -1..1: pass --input-range unit, or multiply by 128, round and clip."
    if low >= 0 and high <= 255 and whole:
        return "It looks like an 8-bit image in 0..255: pass --input-range uint8, or subtract 128."
    if low >= LOWEST and high <= HIGHEST and whole:
        return "It looks like the chip's range already: pass --input-range chip."
    return "Scale, round and clip it as the firmware will."


@np.errstate(invalid="ignore")
def as_bytes(values: Array) -> Int8Array | None:
    integers = values.astype(np.int8, copy=False)
    return None if integers is not values and np.count_nonzero(integers != values) else integers


def fits_type(values: Array, dtype: str) -> bool:
    """Whether all the values are whole numbers that this integer type holds."""
    limits = np.iinfo(dtype)
    return bool(((values >= limits.min) & (values <= limits.max) & (values == np.floor(values))).all())


def range_of_type(dtype: str) -> str:
    """Such as "-128..127", for messages."""
    limits = np.iinfo(dtype)
    return f"{limits.min}..{limits.max}"


def to_chip(values: Array, input_range: str | None = None) -> Int8Array:
    """Never wraps, clips or rounds, but for the conversion that `input_range` asks for."""
    if input_range is None and (integers := as_bytes(values)) is not None:
        return integers
    input_range = (input_range or "chip").lower()
    bottom, top = choose("input range", input_range, RANGES)
    shifted = values.astype(np.float64) - 128 if input_range == "uint8" else values
    is_real = input_range in ("unit", "normalize")
    if (not is_real or not values.size) and (integers := as_bytes(shifted)) is not None:
        return integers
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(low + high):
        raise InputError("the input holds NaN or infinity. Check how it was prepared.")
    if is_real and bottom <= low and high <= top:
        # The difference is taken in the array's own type, as in training.
        centred = values if input_range == "unit" else (values - 0.5) * 2
        return np.clip(np.round(centred.astype(np.float64) * 128), LOWEST, HIGHEST).astype(np.int8)
    whole = values.dtype.kind != "f" or np.array_equal(values, np.round(values))
    wanted = f"{'values' if is_real else 'whole numbers'} in {bottom}..{top}"
    found = f"{'whole numbers' if whole else 'fractions'} in {low:g}..{high:g}"
    raise InputError(f"the input holds {found}, where {wanted} belong. {_diagnose(low, high, whole)}")


@np.errstate(invalid="ignore", over="ignore")
def to_type(values: Array, dtype: str) -> Array:
    """Never wraps, clips or rounds to a whole number."""
    typed = values.astype(dtype, copy=False)
    if dtype == "float32" and not np.isfinite(typed).all():
        raise InputError("the input holds NaN or infinity. Check how it was prepared.")
    if dtype != "float32" and typed is not values and (typed != values).any():
        remedy = "If they are real values, pass --input-range real, or round(x / scale) + zero_point, clipped."
        if dtype == "int8" and np.array_equal(values.astype(np.uint8), values):
            remedy += " If they are pixels, --input-range uint8 subtracts 128."
        raise InputError(
            f"the input holds values in {values.min():g}..{values.max():g} that are no {dtype}, which the model takes. "
            f"{remedy}"
        )
    return typed


@np.errstate(over="ignore")
def quantize(real: Array, scale: float, zero_point: int, dtype: str = "int8") -> Array:
    """Quantize real values as TFLite's QUANTIZE operator does: divide in float32, and round ties away from zero."""
    quotient = to_type(real, "float32") / np.float32(scale)
    steps = quotient.astype(np.float64)  # adding a half in float32 could itself round
    rounded = np.trunc(steps + np.copysign(0.5, steps))
    limits = np.iinfo(dtype)
    return np.clip(rounded + zero_point, limits.min, limits.max).astype(dtype)


def typed(arrays: Sequence[Array], types: Types) -> Batch:
    return tuple(map(to_type, arrays, types) if types else map(to_chip, arrays))


def without_batch_axis(shape: Shape) -> Shape:
    """The graph's shape for a tensor that has this shape in a TFLite or ONNX file, when the file runs one input."""
    if len(shape) > 1 and shape[0] == 1:
        return shape[1:]
    return shape or (1,)


def check_size(shape: Shape) -> None:
    if min(shape, default=0) < 1 or math.prod(shape) > MAX_TENSOR_VALUES:
        raise InputError(f"an input of shape {shape} is empty or past the limit of {MAX_TENSOR_VALUES} values.")


def as_example(inputs: Any) -> Batch:
    """A batch that fixes the shapes of the inputs."""
    arrays = as_arrays(inputs)
    for array in arrays:
        if array.ndim < 2 or not len(array):
            raise InputError(
                f"the example has shape {array.shape}. Give a batch of at least one input, such as x[None]."
            )
        check_size(array.shape[1:])
    return as_batch(tuple(arrays), [array.shape[1:] for array in arrays])


def shape_hint(found: Shape, wanted: Shape) -> str:
    if len(wanted) > 1 and found[-len(wanted) :] == (*wanted[1:], wanted[0]):
        return "It looks channels-last: pass --layout hwc, or move the channels first."
    return "Add the batch axis, as in x[None]." if found == wanted else "Give inputs of the example's shape."


def as_shaped(inputs: Any, shapes: Sequence[Shape]) -> Arrays:
    """Batches of these shapes, whose values are still to be checked."""
    if type(inputs) is np.ndarray and len(shapes) == 1 and inputs.shape[1:] == shapes[0] and inputs.dtype.kind in "fi":
        return [inputs]  # the usual case; for a small network, the checks below would be a tenth of its time
    arrays = as_arrays(inputs)
    if len(arrays) != len(shapes):
        raise InputError(
            f"the model has {len(shapes)} input(s), and {len(arrays)} were given. A tuple stands for several."
        )
    for array, shape in zip(arrays, shapes):
        if array.shape[1:] != shape:
            raise InputError(
                f"the input has shape {array.shape}, not that of a batch of {shape}. {shape_hint(array.shape, shape)}"
            )
    if len({len(array) for array in arrays}) > 1:
        raise InputError(f"the inputs have batch sizes {[len(array) for array in arrays]}. Give as many of each.")
    return arrays


def as_batch(inputs: Any, shapes: Sequence[Shape], types: Types = None) -> Batch:
    return typed(as_shaped(inputs, shapes), types)


def shapes_of(batch: Batch) -> tuple[Shape, ...]:
    return tuple(part.shape[1:] for part in batch)


def spread(batches: Iterable[Batch], total: int, count: int) -> Batch:
    """Up to `count` of the `total` inputs in these batches, evenly spaced, since data is often sorted by class."""
    wanted = np.linspace(0, total - 1, min(count, total)).round().astype(np.intp)
    kept = []
    start = 0
    for batch in batches:
        stop = start + len(batch[0])
        rows = wanted[(start <= wanted) & (wanted < stop)] - start
        kept.append([x[rows] for x in batch])
        start = stop
    return tuple(np.concatenate(pieces) for pieces in zip(*kept))


def split(batch: Batch, rows: int) -> Iterator[Batch]:
    return (tuple(x[at : at + rows] for x in batch) for at in range(0, len(batch[0]), rows))
