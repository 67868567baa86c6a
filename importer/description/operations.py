"""The graph operations that a description's layer is made of."""

import math
from typing import Any, Literal

import numpy as np

from bittrue.files import InputError, sizes_text
from bittrue.files.values import HIGHEST, LOWEST, Array, Shape
from bittrue.graph import ops
from bittrue.graph.ops import swap_channels
from bittrue.importer.description.misfits import Misfit, MisfitError, per_axis
from bittrue.importer.description.weight_sources import Parameters
from bittrue.targets.max7800x import stored_weights
from bittrue.targets.max7800x.description import Layer
from bittrue.targets.max7800x.devices import Device

AXES = {"conv1d": 1, "conv2d": 2, "convtranspose2d": 2, "linear": 0}
IN_ORDER = "Layers take their weights in the order of the checkpoint's keys"


def pools(layer: Layer) -> bool:
    """A stride alone picks every so many values, as a window of 1 does."""
    return bool(layer.max_pool or layer.avg_pool) or set(layer.pool_stride) != {1}


def pooling(layer: Layer, axes: int, round_avg: bool) -> ops.Pool:
    kind: Literal["max", "avg"] = "avg" if layer.avg_pool else "max"
    window, stride, dilation = (per_axis(layer, key, axes) for key in (f"{kind}_pool", "pool_stride", "pool_dilation"))
    return ops.Pool(kind, window, stride, dilation, round_avg and kind == "avg")


def kernel_of(layer: Layer) -> Shape:
    axes = AXES[layer.operation]
    return per_axis(layer, "kernel_size", axes, 9 if axes == 1 else 3)


def _fitted_weight(layer: Layer, parameters: Parameters, misfits: list[Misfit]) -> Array:
    """A linear map and a convolution with a kernel of 1 are the same to the chip."""
    weight = parameters.weight
    kernel = kernel_of(layer)
    stored = tuple(weight.shape[2:])
    if weight.ndim >= 2 and math.prod(stored) == math.prod(kernel) == 1:
        return weight.reshape(*weight.shape[:2], *kernel)
    gets = f"its weights, those of {parameters.key} in the checkpoint,"
    if weight.ndim != len(kernel) + 2:
        fitting = {2: "linear", 3: "conv1d", 4: "conv2d"}.get(weight.ndim)
        cause = f"it is a {layer.operation} layer, and {gets} have shape {tuple(weight.shape)}."
        remedy = f"Set operation: {fitting}, or check the order." if fitting else "Check the checkpoint."
        raise MisfitError(layer, "operation", cause, f"{remedy} {IN_ORDER}.")
    if stored != kernel:
        default = "" if layer.kernel_size else " by default"
        cause = f"kernel_size is {sizes_text(kernel)}{default}, and {gets} have a kernel of {sizes_text(stored)}."
        remedy = f"Set kernel_size: {sizes_text(stored)}, or check the order. {IN_ORDER}."
        misfits.append(Misfit(layer, layer.line_of("kernel_size"), cause, remedy))
    return weight


def _check(layer: Layer, parameters: Parameters, device: Device) -> None:
    if layer.quantization == "binary" and not (np.abs(parameters.weight) == 1).all():
        cause = f"quantization is binary, and not all weights of {parameters.key} are -1 or +1."
        raise InputError(cause, "Give the checkpoint's bits.", "weights")
    if layer.activate not in device.activations:
        raise InputError(f"the {device.name} has no {layer.activate}.", "Use ReLU.", "activate")
    stored_weights.check_final_scale(parameters.final_scale)
    stored_weights.check_weights(device, parameters.weight, parameters.bits)
    shift = None if layer.output_width == 32 else parameters.output_shift
    stored_weights.check_bias_and_shift(parameters.bias, parameters.bits, shift)


def weighted(layer: Layer, parameters: Parameters, device: Device, misfits: list[Misfit]) -> ops.Weighted:
    weight = _fitted_weight(layer, parameters, misfits)
    bias = parameters.bias
    axes = AXES[layer.operation]
    groups = layer.groups if axes else 1
    bits = parameters.bits
    rows, columns, *_ = weight.shape
    if rows % groups:
        cause = f"groups is {groups}, which does not divide the {rows} channels of {parameters.key}."
        raise MisfitError(layer, "groups", cause, "Give the model's groups.")
    outputs = columns * groups if layer.operation == "convtranspose2d" else rows
    if bias is not None and bias.shape != (outputs,):
        cause = f"it puts out {outputs} channels, and the bias of {parameters.key} has shape {bias.shape}."
        raise MisfitError(layer, "operation", cause, "Check its operation and its groups.")
    if layer.out_channels not in (None, outputs):
        cause = f"out_channels is {layer.out_channels}, and its weights, those of {parameters.key}, put out {outputs}."
        misfits.append(Misfit(layer, layer.line_of("out_channels"), cause, f"Set out_channels: {outputs}."))
    try:
        _check(layer, parameters, device)
    except InputError as error:
        key = {"weights": "quantization", "": "output_shift"}.get(error.subject, error.subject)
        misfits.append(Misfit(layer, layer.line_of(key, "quantization"), error.cause, error.remedy))

    # What is out of range is a misfit by now. It is clipped, so that the ranges after it can still be worked out.
    activation: Any = layer.activate and layer.activate.lower()
    shift = int(np.clip(parameters.output_shift, -64, 64)) + 8 - bits
    common: dict[str, Any] = {
        "weight": weight.clip(LOWEST, HIGHEST).astype(np.int8),
        "bias": None if bias is None else stored_weights.accumulator_bias(bias.clip(-(2**31), 2**31), bits),
        "weight_bits": bits,
        "rescale": None if layer.output_width == 32 else ops.Rescale.from_shift(shift, activation),
    }
    stride, pad, dilation = (per_axis(layer, key, axes) for key in ("stride", "pad", "dilation"))
    if layer.operation == "convtranspose2d":
        common["weight"] = swap_channels(common["weight"], groups)
        return ops.ConvTranspose(**common, groups=groups, padding=pad)
    if not axes:
        return ops.Linear(**common)
    return ops.Conv(**common, groups=groups, stride=stride, padding=tuple(zip(pad, pad)), dilation=dilation)
