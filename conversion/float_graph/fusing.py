"""Moving normalization and activations into layers with weights, which alone have them on the chip."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bittrue.conversion.float_graph.nodes import (
    Activation,
    Affine,
    Glue,
    Input,
    Network,
    Node,
    Pool,
    Sum,
    Weighted,
    diagonal,
    is_nonnegative,
    per_channel,
)
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.targets.max7800x.devices import Device
from bittrue.targets.tflite_micro.target import MicroBuild


def _commutes(node: Node, gain: Tensor, offset: Tensor) -> bool:
    """Whether pooling gives the same before these factors and offsets as after them."""
    if not isinstance(node, Pool) or per_channel(gain, 0) is None or per_channel(offset, 0) is None:
        return False
    return node.op.kind == "avg" or node.op.area == 1 or bool((gain >= 0).all())


def _spread(values: Tensor, shape: Shape) -> Tensor:
    """Values that are the same within each channel, at another spatial size."""
    return values[:, *[slice(1)] * (values.ndim - 1)].expand(shape)


def _fold_backward(network: Network, affine: Affine) -> bool:
    node, gain, offset = affine.inputs[0], affine.gain, affine.offset
    while network.only_reader(node) and isinstance(node, Pool | Glue):
        source, uniform = node.inputs[0], per_channel(gain, 0) is not None and per_channel(offset, 0) is not None
        if isinstance(node.op, ops.Reshape):
            gain, offset = gain.reshape(source.shape), offset.reshape(source.shape)
        elif _commutes(node, gain, offset) or (isinstance(node.op, ops.Take) and node.op.axis > 0 and uniform):
            gain, offset = _spread(gain, source.shape), _spread(offset, source.shape)
        else:
            return False
        node = source
    if not network.only_reader(node) or not isinstance(node, Input | Weighted):
        return False
    axis = node.channel_axis if isinstance(node, Weighted) else 0
    factors, shifts = per_channel(gain, axis), per_channel(offset, axis)
    if factors is None or shifts is None:
        return False
    if isinstance(node, Input):
        if not factors.all() or isinstance(network.target, MicroBuild):  # such a file takes the float model's own input
            return False
        node.gain, node.offset = node.gain * gain, node.offset * gain + offset
        network.note(affine.origin, "it is folded into encode")
        return True
    passes_activation = node.ceiling is None and not shifts.any() and bool((factors >= 0).all())
    if not (node.is_plain or passes_activation) or (node.role == "copy" and node.padding):
        return False
    node.weight, node.role = node.weight * node.by_row(factors), "gain" if node.role == "copy" else node.role
    node.steps = None if node.steps is None else node.steps * factors.abs()
    if node.bias is not None or shifts.any():
        node.bias = shifts if node.bias is None else node.bias * factors + shifts
    network.note(affine.origin, f"it is folded into {node.origin}")
    return True


def _fold_forward(network: Network, affine: Affine) -> bool:
    node, gain, offset = network.only_reader(affine), affine.gain, affine.offset
    while isinstance(node, Pool | Glue):
        if _commutes(node, gain, offset):
            gain, offset = _spread(gain, node.shape), _spread(offset, node.shape)
        elif isinstance(node.op, ops.Reshape | ops.Transpose | ops.Take):
            gain, offset = node.compute(gain[None])[0], node.compute(offset[None])[0]
        else:
            return False
        node = network.only_reader(node)
    if not isinstance(node, Weighted) or node.role == "copy" or node.steps is not None:
        return False
    factors, shifts = per_channel(gain, node.channel_axis), per_channel(offset, node.channel_axis)
    # The zeros of padding, and those that a transposed convolution puts between values, get no offset.
    if factors is None or shifts is None or (shifts.any() and (node.padding or node.kind == "ConvTranspose2d")):
        return False
    if shifts.any():
        added = (node.weight * node.by_column(shifts)).flatten(1).sum(1)
        node.bias = added if node.bias is None else node.bias + added
    node.weight = node.weight * node.by_column(factors)
    network.note(affine.origin, f"it is folded into {node.origin}")
    return True


def _with_channels(network: Network, node: Node, shape: Shape) -> None:
    """Let a node that treats each value alone work on another shape."""
    source, original = node.inputs[0], node.shape
    before = Glue(name=f"{node.name}_in", origin=node.origin, inputs=[source], shape=shape, op=ops.Reshape(shape))
    network.nodes.insert(network.nodes.index(node), before)
    node.inputs, node.shape = [before], shape
    network.append_to(
        node, replace(before, name=f"{node.name}_out", inputs=[node], shape=original, op=ops.Reshape(original))
    )


def own_layer(network: Network, node: Affine | Activation) -> None:
    """Replace the node by a 1x1 convolution that does the same."""
    parts = [node.gain, node.offset] if isinstance(node, Affine) else []
    if any(per_channel(part, 0) is None for part in parts):
        _with_channels(network, node, (math.prod(node.shape),))
    elif not 1 <= len(node.shape) <= 3:
        _with_channels(network, node, (node.shape[0], math.prod(node.shape[1:])) if node.shape else (1,))
    if isinstance(node, Affine):
        gain, offset = (part.reshape(node.shape[0], -1)[:, 0] for part in parts)
        layer = diagonal(node.inputs[0], node.name, node.origin, gain)
        layer.bias = offset if offset.any() else None
        network.note(node.origin, "it cannot be folded, and becomes a 1x1 convolution, which costs a layer")
    else:  # under a ceiling, the result needs a scale of its own
        layer = diagonal(node.inputs[0], node.name, node.origin, torch.ones(node.shape[0]) if node.ceiling else None)
        layer.function, layer.ceiling = node.function, node.ceiling
        network.note(node.origin, "it follows no convolution, so it gets an identity 1x1 one, which costs a layer")
    network.append_to(node, layer)
    network.bypass(node)


def _takers(network: Network, activation: Activation, node: Node) -> list[Weighted] | None:
    """The layers that can apply an activation in its place, if all of its operand comes from such."""
    if not network.only_reader(node):
        return None
    if isinstance(node, Weighted):
        free = node.is_plain or (node.function is not None and activation.function != "Abs" and node.ceiling is None)
        return [node] if free and not (node.role == "copy" and activation.ceiling) else None
    keeps_order = activation.function != "Abs"
    if isinstance(node, Glue) or (
        isinstance(node, Pool) and node.op.kind == "max" and (keeps_order or node.op.area == 1)
    ):
        each = [_takers(network, activation, source) for source in node.inputs]
        return None if None in each else [layer for layers in each for layer in layers or ()]
    return None


def _fuse_activation(network: Network, node: Activation) -> None:
    if node.ceiling is None and is_nonnegative(node.inputs[0]):
        network.bypass(node)
    elif layers := _takers(network, node, node.inputs[0]):
        for layer in layers:
            layer.function, layer.ceiling = layer.function or node.function, node.ceiling
        network.bypass(node)
    elif isinstance(network.target, Device):
        own_layer(network, node)


def _fuse_affine(network: Network, node: Affine, last_resort: bool) -> None:
    source = node.inputs[0]
    if type(source) is Affine and network.only_reader(source):
        node.gain, node.offset = source.gain * node.gain, source.offset * node.gain + node.offset
        node.normalizes |= source.normalizes
        network.bypass(source)
    # Normalizing centres the values before it; any other offset only takes up their range, so it goes on if it can.
    early = node.normalizes or isinstance(node.inputs[0], Input) or not node.offset.any()
    folds = (_fold_backward, _fold_forward) if early else (_fold_forward, _fold_backward)
    if (bool((node.gain == 1).all()) and not node.offset.any()) or any(fold(network, node) for fold in folds):
        network.bypass(node)
    elif last_resort and isinstance(network.target, Device):
        own_layer(network, node)


def _merge_sums(network: Network, node: Sum) -> None:
    for index in (0,) if node.subtracts else (1, 0):
        inner = node.inputs[index]
        alike = isinstance(inner, Sum) and inner.subtracts == node.subtracts and network.only_reader(inner)
        if alike and len(inner.inputs) + len(node.inputs) <= ops.MOST_OPERANDS + 1:
            node.inputs[index : index + 1] = inner.inputs
            network.nodes.remove(inner)


def fuse(network: Network) -> None:
    """For a MAX7800x, this leaves only inputs, layers and glue."""
    for node in list(network.nodes):
        if type(node) is Affine:
            _fuse_affine(network, node, last_resort=type(network.only_reader(node)) is not Affine)
        elif type(node) is Activation:
            _fuse_activation(network, node)
        elif isinstance(node, Sum) and isinstance(network.target, Device):
            _merge_sums(network, node)
