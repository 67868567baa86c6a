"""The chip layers that the steps of a description's layer are made of."""

import math

import torch
from torch import nn

from bittrue.files.errors import BittrueError
from bittrue.graph.ops import Shape
from bittrue.importer.description.misfits import Misfit, MisfitError, per_axis
from bittrue.importer.description.weight_sources import Parameters
from bittrue.layers import eltwise
from bittrue.layers.capture import checks
from bittrue.layers.constraints import Limits
from bittrue.layers.conv import pool_module
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.targets.max7800x.description import Layer

AXES = {"conv1d": 1, "conv2d": 2, "convtranspose2d": 2, "linear": 0}
ELTWISE = {kind.kind: kind for kind in (eltwise.Add, eltwise.Sub, eltwise.BitwiseXor, eltwise.BitwiseOr)}
IN_ORDER = "Layers take their weights in the order of the checkpoint's keys"


def pools(layer: Layer) -> bool:
    """A stride alone picks every so many values, as a window of 1 does."""
    return bool(layer.max_pool or layer.avg_pool) or set(layer.pool_stride) != {1}


def _pooling(layer: Layer, axes: int | None) -> tuple[str | None, nn.Module | None]:
    if axes is None or not pools(layer):
        return None, None
    kind = "Avg" if layer.avg_pool else "Max"
    sizes = (per_axis(layer, key, axes) for key in (f"{kind.lower()}_pool", "pool_stride", "pool_dilation"))
    window, stride, dilation = sizes
    return kind, pool_module(kind, window, stride, dilation, axes)


def weightless(layer: Layer, axes: int | None) -> QuantizationAwareModule:
    """The layer's pooling over so many axes; with None, a copy."""
    kind, pool = _pooling(layer, axes)
    return QuantizationAwareModule(kind, None, False, 8, 8, True, pool)


def kernel_of(layer: Layer) -> Shape:
    axes = AXES[layer.operation]
    return per_axis(layer, "kernel_size", axes, 9 if axes == 1 else 3)


def _kernel_text(kernel: Shape) -> str:
    return "x".join(map(str, kernel))


def _fitted_weight(layer: Layer, parameters: Parameters, misfits: list[Misfit]) -> torch.Tensor:
    """A linear map and a convolution with a kernel of 1 are the same to the chip."""
    weight, kernel = parameters.weight, kernel_of(layer)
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
        cause = f"kernel_size is {_kernel_text(kernel)}{default}, and {gets} have a kernel of {_kernel_text(stored)}."
        remedy = f"Set kernel_size: {_kernel_text(stored)}, or check the order. {IN_ORDER}."
        misfits.append(Misfit(layer, layer.line_of("kernel_size"), cause, remedy))
    return weight


def _operation(layer: Layer, parameters: Parameters, misfits: list[Misfit]) -> nn.Module:
    weight, bias, axes = _fitted_weight(layer, parameters, misfits), parameters.bias, AXES[layer.operation]
    groups, (rows, columns, *kernel) = layer.groups if axes else 1, weight.shape
    if rows % groups:
        cause = f"groups is {groups}, which does not divide the {rows} channels of {parameters.key}."
        raise MisfitError(layer, "groups", cause, "Give the model's groups.")
    stride, pad, dilation = (per_axis(layer, key, axes) for key in ("stride", "pad", "dilation"))
    outputs = columns * groups if layer.operation == "convtranspose2d" else rows
    # On the meta device, no weights are drawn only to be replaced.
    if layer.operation == "linear":
        op: nn.Module = nn.Linear(columns, rows, False, device="meta")
    elif layer.operation == "convtranspose2d":
        op = nn.ConvTranspose2d(rows, outputs, kernel, 2, pad, 1, groups, False, device="meta")  # type: ignore[arg-type]
    else:
        kind = nn.Conv1d if axes == 1 else nn.Conv2d
        op = kind(columns * groups, rows, kernel, stride, pad, dilation, groups, False, device="meta")  # type: ignore[arg-type]
    if bias is not None and bias.shape != (outputs,):
        cause = f"it puts out {outputs} channels, and the bias of {parameters.key} has shape {tuple(bias.shape)}."
        raise MisfitError(layer, "operation", cause, "Check its operation and its groups.")
    if layer.out_channels not in (None, outputs):
        cause = f"out_channels is {layer.out_channels}, and its weights, those of {parameters.key}, put out {outputs}."
        misfits.append(Misfit(layer, layer.line_of("out_channels"), cause, f"Set out_channels: {outputs}."))
    op.weight = nn.Parameter(weight.clone())
    op.bias = None if bias is None else nn.Parameter(bias.clone())  # type: ignore[assignment]
    return op


def weighted(layer: Layer, parameters: Parameters, pooled: bool, misfits: list[Misfit]) -> QuantizationAwareModule:
    """The layer's own operation, after its pooling unless that is done already."""
    kind, pool = _pooling(layer, None if pooled else AXES[layer.operation])
    wide, bits = layer.output_width == 32, parameters.bits
    op = _operation(layer, parameters, misfits)
    module = QuantizationAwareModule(kind, None if wide else layer.activate, wide, bits, bits, True, pool, op)
    module.assign(output_shift=parameters.output_shift, final_scale=parameters.final_scale)
    if layer.quantization == "binary" and not bool((parameters.weight.abs() == 1).all()):
        cause = f"quantization is binary, and not all weights of {parameters.key} are -1 or +1."
        misfits.append(Misfit(layer, layer.line_of("quantization"), cause, "Give the checkpoint's bits."))
    key = "groups"
    try:
        if layer.groups > 1 and not isinstance(op, nn.Linear):  # most likely, the device was not named
            Limits(op).groups(layer.groups, layer.groups, layer.groups)
        key = "output_shift"
        checks.check_parameters(module)
        checks.check_integers(module)
    except BittrueError as error:
        cause, _, remedy = str(error).partition(". ")
        line = layer.line_of("quantization") if "-bit weights" in cause else layer.line_of(key, "quantization")
        misfits.append(Misfit(layer, line, f"{cause}.", remedy))
        module.assign(output_shift=max(-64, min(64, parameters.output_shift)))  # so that its range can be worked out
    return module
