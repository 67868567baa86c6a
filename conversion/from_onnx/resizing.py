"""ONNX's Resize."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx.call import Call, picked
from bittrue.conversion.from_torch.own_calls import interpolate_from_corner
from bittrue.files import UnsupportedError
from bittrue.files.values import Array


def _sources(call: Call, old: int, new: int, scale: float, dtype: type[np.floating] = np.float64) -> Array:
    """Where in the old axis each value of the new one lies."""
    index = np.arange(new, dtype=dtype)
    mode = call.get("coordinate_transformation_mode", "half_pixel")
    found = {
        "asymmetric": index / scale,
        "half_pixel": (index + 0.5) / scale - 0.5,
        "pytorch_half_pixel": ((index + 0.5) / scale - 0.5) * (new > 1),
        "tf_half_pixel_for_nn": (index + 0.5) / scale,
        "align_corners": index * (old - 1) / max(new - 1, 1),
    }
    if mode not in found:
        raise UnsupportedError(f"its coordinates are '{mode}'. Resize with half-pixel centres or aligned corners.")
    return found[mode]


def _usual_sources(coordinates: str, old: int, new: int) -> Array:
    """As `_sources`, for the torch call that `_bilinear` makes for such coordinates."""
    if coordinates == "align_corners":
        return np.linspace(0, old - 1, new)
    if coordinates == "asymmetric":
        return np.arange(new) * old / new
    return (np.arange(new) + 0.5) * old / new - 0.5


def _bilinear(call: Call, changed: dict[int, tuple[int, float]]) -> Tensor:
    """`changed` has the new size and the scale of some axes. The channels may be first or last."""
    coordinates = call.get("coordinate_transformation_mode", "half_pixel")
    for axis, (new, scale) in changed.items():
        old = call.x.shape[axis]
        is_usual = np.allclose(_sources(call, old, new, scale), _usual_sources(coordinates, old, new), atol=1e-4)
        if not is_usual or (call.get("antialias") and new < old):
            raise UnsupportedError(
                f"it is bilinear with '{coordinates}' coordinates and a scale of {scale:g}, which bittrue does not "
                "write. Resize to a whole size without antialiasing, with half-pixel centres or aligned corners."
            )

    channel_axis = 3 if 1 in changed else 1
    sizes = [changed[axis][0] if axis in changed else size for axis, size in enumerate(call.x.shape)]
    size = tuple(sizes[axis] for axis in (1, 2, 3) if axis != channel_axis)
    images = call.x.movedim(channel_axis, 1)
    if coordinates == "asymmetric":
        resized = interpolate_from_corner(images, size)
    else:
        resized = functional.interpolate(images, size, mode="bilinear", align_corners=coordinates == "align_corners")
    return resized.movedim(1, channel_axis)


def _changed_axes(call: Call) -> dict[int, tuple[int, float]]:
    """The new size and the scale of each axis that is resized, other than the batch's."""
    shape = call.x.shape
    axes = [axis % len(shape) for axis in call.get("axes", range(len(shape)))]
    sizes = call.numbers(3)
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if not sizes:
        scales = call.numbers(2)
        sizes = [math.floor(np.float32(shape[axis] * scale)) for axis, scale in zip(axes, scales)]
    else:
        scales = [new / shape[axis] for axis, new in zip(axes, sizes)]
        if policy != "stretch":
            common = min(scales) if policy == "not_larger" else max(scales)
            scales = [common] * len(axes)
            sizes = [math.floor(shape[axis] * common + 0.5) for axis in axes]
    return {axis: (new, scale) for axis, new, scale in zip(axes, sizes, scales) if axis and scale != 1}


def resize(call: Call) -> Tensor:
    x = call.x
    mode = call.get("mode", "nearest")
    changed = _changed_axes(call)
    if mode == "linear" and x.ndim == 4 and not {1, 3} <= {*changed}:
        return _bilinear(call, changed)
    if mode == "linear" and x.ndim == 3 and {*changed} == {2}:  # as an image of one row
        return _bilinear(replace(call, operands=[x.unsqueeze(2)]), {3: changed[2]}).squeeze(2)
    if mode != "nearest":
        raise UnsupportedError(f"it resizes in mode '{mode}'. Use 'nearest', or bilinear on rows and columns.")
    for axis, (new, scale) in changed.items():
        at = _sources(call, x.shape[axis], new, scale, np.float32)  # as ONNX Runtime, or it would pick a neighbour
        rounded = {"floor": np.floor(at), "ceil": np.ceil(at), "round_prefer_ceil": np.floor(at + 0.5)}
        x = picked(x, axis, rounded.get(call.get("nearest_mode"), np.ceil(at - 0.5)).clip(0, x.shape[axis] - 1))
    return x
