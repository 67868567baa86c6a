"""Folding `Affine` nodes into weights, and fusing `Activation` nodes into the layers ahead of them.

Either may pass through pooling and glue on its way, as long as the result stays the same and no other reader is
affected. What cannot be fused stays a node of its own, unless a subclass of `Fuser` sees to it.
"""

import torch
from torch import Tensor

from bittrue.conversion.float_graph.channels import per_channel
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import (
    Activation,
    Affine,
    Glue,
    Input,
    Node,
    Pooling,
    Sum,
    Weighted,
    is_nonnegative,
)
from bittrue.files.values import Shape
from bittrue.graph import ops

_FLOAT32_ERROR = 1e-6  # relative, after a few operations


def _is_by_channel(gain: Tensor, offset: Tensor) -> bool:
    return per_channel(gain, 0) is not None and per_channel(offset, 0) is not None


def _commutes_with_pooling(node: Node, gain: Tensor, offset: Tensor) -> bool:
    """Whether the node is pooling that gives the same ahead of this affine map as after it."""
    if not isinstance(node, Pooling) or not _is_by_channel(gain, offset):
        return False
    keeps_order = bool((gain >= 0).all())
    return node.op.kind == "avg" or node.op.area == 1 or keeps_order


def _at_other_size(values: Tensor, shape: Shape) -> Tensor:
    """Values that are the same throughout each channel, for a tensor of another spatial size."""
    first_pixel = [slice(1)] * (values.ndim - 1)
    return values[:, *first_pixel].expand(shape)


class Fuser:
    """`run` fuses all that it can. A target with other needs overrides the three methods that follow it."""

    def __init__(self, graph: FloatGraph) -> None:
        self.graph = graph

    def run(self) -> None:
        # The exact types count, since an `Input` is an `Affine` too, and a `Weighted` an `Activation`.
        for node in list(self.graph.nodes):
            if type(node) is Affine:
                self._fold_affine(node)
            elif type(node) is Activation:
                self._fuse_activation(node)
            elif isinstance(node, Sum):
                self.visit_sum(node)

    def may_fold_into_inputs(self) -> bool:
        """Whether `encode` may take over arithmetic. If not, the integer model takes the float model's own input."""
        return False

    def visit_unfused(self, node: Affine | Activation) -> None:
        """Called for each node that no layer could take over."""

    def visit_sum(self, node: Sum) -> None:
        """Called for each sum, after all nodes ahead of it."""

    def _fold_affine(self, affine: Affine) -> None:
        graph = self.graph
        earlier = affine.inputs[0]
        if type(earlier) is Affine and graph.only_reader(earlier):
            affine.offset = earlier.offset * affine.gain + affine.offset
            affine.gain = earlier.gain * affine.gain
            affine.is_batch_norm |= earlier.is_batch_norm
            graph.bypass(earlier)

        # In training, torch divides a layer's result by the gains of its batch normalization, which then cancel.
        # They are merged first, so that the given scales of the layer's weights stay the same to the last bit.
        layer = affine.inputs[0]
        if isinstance(layer, Weighted) and layer.origin in graph.given_weight_scales:
            if type(graph.only_reader(affine)) is Affine:
                return
            if torch.allclose(affine.gain, torch.ones(()), rtol=_FLOAT32_ERROR, atol=0):
                affine.gain = torch.ones_like(affine.gain)

        # Batch normalization centres the values, which the layer ahead of it gains from. Any other offset would only
        # use up that layer's range, so it goes into the next layer if it can.
        if affine.is_batch_norm or isinstance(affine.inputs[0], Input) or not affine.offset.any():
            folds = (self._fold_backward, self._fold_forward)
        else:
            folds = (self._fold_forward, self._fold_backward)

        is_identity = bool((affine.gain == 1).all()) and not affine.offset.any()
        if is_identity or any(fold(affine) for fold in folds):
            graph.bypass(affine)
        elif type(graph.only_reader(affine)) is not Affine:  # or else that one will take it in
            self.visit_unfused(affine)

    def _fold_backward(self, affine: Affine) -> bool:
        """Fold it into the layer or the input that makes its operand. Returns whether that was possible."""
        graph = self.graph
        node = affine.inputs[0]
        gain, offset = affine.gain, affine.offset
        while graph.only_reader(node) and isinstance(node, Pooling | Glue):
            source = node.inputs[0]
            picks_pixels = isinstance(node.op, ops.Take) and node.op.axis > 0
            if isinstance(node.op, ops.Reshape):
                gain, offset = gain.reshape(source.shape), offset.reshape(source.shape)
            elif _commutes_with_pooling(node, gain, offset) or (picks_pixels and _is_by_channel(gain, offset)):
                gain, offset = _at_other_size(gain, source.shape), _at_other_size(offset, source.shape)
            else:
                return False
            node = source
        if not graph.only_reader(node) or not isinstance(node, Input | Weighted):
            return False
        channel_gains = per_channel(gain, node.channel_axis)
        channel_offsets = per_channel(offset, node.channel_axis)
        if channel_gains is None or channel_offsets is None:
            return False

        if isinstance(node, Input):
            if not self.may_fold_into_inputs() or not channel_gains.all():
                return False
            node.gain = node.gain * gain
            node.offset = node.offset * gain + offset
            graph.note(affine.origin, "it is folded into encode")
            return True

        only_stretches = not channel_offsets.any() and bool((channel_gains >= 0).all())
        passes_activation = only_stretches and node.ceiling is None
        if node.has_activation and not passes_activation:
            return False
        if node.role == "copy":
            if node.padding:
                return False
            node.role = "gain"
        node.weight = node.weight * node.per_output(channel_gains)
        if node.weight_scales is not None:
            node.weight_scales = node.weight_scales * channel_gains.abs()
        if node.bias is not None:
            node.bias = node.bias * channel_gains + channel_offsets
        elif channel_offsets.any():
            node.bias = channel_offsets
        graph.note(affine.origin, f"it is folded into {node.origin}")
        return True

    def _fold_forward(self, affine: Affine) -> bool:
        """Fold it into the layer that reads its result. Returns whether that was possible."""
        node = self.graph.only_reader(affine)
        gain, offset = affine.gain, affine.offset
        while isinstance(node, Pooling | Glue):
            if _commutes_with_pooling(node, gain, offset):
                gain, offset = _at_other_size(gain, node.shape), _at_other_size(offset, node.shape)
            elif isinstance(node.op, ops.Reshape | ops.Transpose | ops.Take):
                gain, offset = node.compute(gain[None])[0], node.compute(offset[None])[0]
            else:
                return False
            node = self.graph.only_reader(node)
        # Factors for the input channels would spoil the integers that a QDQ file gives the weights.
        if not isinstance(node, Weighted) or node.role == "copy" or node.weight_scales is not None:
            return False
        channel_gains = per_channel(gain, node.channel_axis)
        channel_offsets = per_channel(offset, node.channel_axis)
        if channel_gains is None or channel_offsets is None:
            return False

        if channel_offsets.any():
            # The zeros of padding, and those that a transposed convolution puts between values, must get no offset.
            if node.padding or node.kind == "ConvTranspose2d":
                return False
            extra_bias = (node.weight * node.per_input(channel_offsets)).flatten(1).sum(1)
            node.bias = extra_bias if node.bias is None else node.bias + extra_bias
        node.weight = node.weight * node.per_input(channel_gains)
        self.graph.note(affine.origin, f"it is folded into {node.origin}")
        return True

    def _fuse_activation(self, activation: Activation) -> None:
        operand = activation.inputs[0]
        if activation.ceiling is None and is_nonnegative(operand):
            self.graph.bypass(activation)
            return
        layers = self._layers_to_activate(activation, operand)
        if not layers:
            self.visit_unfused(activation)
            return
        for layer in layers:
            layer.function = layer.function or activation.function
            layer.ceiling = activation.ceiling
        self.graph.bypass(activation)

    def _layers_to_activate(self, activation: Activation, node: Node) -> list[Weighted] | None:
        """The layers that make all of the node's values, if each of them can apply the activation. Otherwise None."""
        if not self.graph.only_reader(node):
            return None
        is_monotonic = activation.function != "Abs"
        if isinstance(node, Weighted):
            merges_with_own = is_monotonic and node.ceiling is None
            if node.has_activation and not merges_with_own:
                return None
            if node.role == "copy" and activation.ceiling:  # a ceiling needs a scale of its own, which a copy lacks
                return None
            return [node]

        is_max_pooling = isinstance(node, Pooling) and node.op.kind == "max" and (is_monotonic or node.op.area == 1)
        if not (is_max_pooling or isinstance(node, Glue)):
            return None
        layers = []
        for source in node.inputs:
            found = self._layers_to_activate(activation, source)
            if found is None:
                return None
            layers += found
        return layers
