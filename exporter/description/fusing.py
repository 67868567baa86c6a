"""Fusing the nodes of a graph into the chip's layers.

The nodes are visited in order. Pooling, element-wise operations, concatenation, cropping and reshaping get no layer at
first. They stay *pending*, as a `LayerInput`, in the hope that the next layer with weights can do them as it reads.
Where it cannot (see `fusion_limits`), or where the result is needed in memory, the pending work is *stored*: it gets a
passthrough layer of its own.

A node that the chip cannot compute at all raises `NoFitError`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from bittrue.exporter.description import host_split
from bittrue.exporter.description.chip import as_image, passes_for, processor_count
from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.fusion_limits import FusionLimits
from bittrue.exporter.description.planned_layers import LayerInput, PlannedLayer
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, input_name
from bittrue.targets.max7800x.stages import runs_in_software

WeightsKey = Callable[[Node], Hashable]  # gives equal keys for nodes that can share their weights


@dataclass(frozen=True)
class FusedNetwork:
    network_input: PlannedLayer
    layers: list[PlannedLayer]
    host_steps: list[str]  # in words, what the model goes on to do with the chip's outputs


def fuse(graph: Graph, limits: FusionLimits, weights_key: WeightsKey) -> FusedNetwork:
    split = host_split.split_outputs(graph)
    if not split.chip_outputs:
        raise NoFitError("the model", "it has no layer for the chip to run.", "Build it from ai8x layers.")
    live_nodes = graph.needed_for(output.tensor for output in graph.outputs)
    fuser = _Fuser(replace(graph, nodes=tuple(live_nodes)), limits, weights_key)
    for node in graph.needed_for(split.chip_outputs):
        fuser.visit(node)
        if node.name in split.chip_outputs:
            fuser.mark_as_output(node)
    return FusedNetwork(fuser.network_input, fuser.layers, split.host_steps)


class _Fuser:
    def __init__(self, graph: Graph, limits: FusionLimits, weights_key: WeightsKey) -> None:
        self._graph = graph
        self._limits = limits
        self._weights_key = weights_key
        shape = host_split.loaded_shape(graph)
        self.network_input = PlannedLayer("input", LayerInput(sources=(), shape=shape), shape)
        self.layers: list[PlannedLayer] = []
        # For each tensor that was visited, how a layer would read it.
        self._pending = {input_name(0): self.network_input.as_input}
        # For pending work: the layer that has stored it, and the name to give such a layer.
        self._stored_by: dict[LayerInput, PlannedLayer] = {}
        self._names: dict[LayerInput, str] = {}

    def visit(self, node: Node) -> None:
        pending = self._fuse_node(node)
        self._pending[node.name] = pending
        has_a_name_to_keep = bool(node.layer) or isinstance(node.op, ops.Pool)
        if has_a_name_to_keep and not pending.is_plain:
            self._names.setdefault(pending, node.name)
        if pending.eltwise and self._use_count(node.name) > 1:
            self._store(pending)  # otherwise every reader would keep all the operands in memory

    def mark_as_output(self, node: Node) -> None:
        layer = self._store(self._pending[node.name])
        if layer.is_network_input:  # only a layer can be an output
            layer = self._add_layer(_name_of(node), layer.as_input, layer.shape)
        layer.is_output = True
        model_layers = [earlier for earlier in self._graph.needed_for([node.name]) if earlier.layer]
        layer.final_exponent = model_layers[-1].exponent if model_layers else 0

    def _fuse_node(self, node: Node) -> LayerInput:
        op = node.op
        changes_only_the_shape = isinstance(op, ops.Reshape) or (isinstance(op, ops.Concat) and len(node.inputs) == 1)
        if changes_only_the_shape:  # `_shaped_operand` catches up on this, for the nodes that depend on the shape
            return self._pending[node.inputs[0]]
        self._refuse_wide_operands(node)
        if isinstance(op, ops.Weighted):
            return self._fuse_weighted(node, op)
        if isinstance(op, ops.Pool):
            return self._fuse_pooling(node, op)
        if isinstance(op, ops.Elementwise):
            return self._fuse_eltwise(node, op)
        if op == ops.Concat(0):
            return self._fuse_concatenation(node)
        if isinstance(op, ops.Take) and self._is_row_crop(node, op):
            return self._fuse_crop(node, op)
        if host_split.is_relu(self._graph, node):
            return self._fuse_relu(node)
        glue = host_split.GLUE_IN_WORDS.get(type(op), "a change of scale")
        cause = f"its input goes through {glue}, for which the chip has no operation."
        remedy = "Remove that step, or move it before the input or after the outputs."
        raise NoFitError(self._next_layer_name(node), cause, remedy)

    def _refuse_wide_operands(self, node: Node) -> None:
        for tensor in node.inputs:
            for source in self._pending[tensor].sources:
                if source.is_wide:
                    cause = f"it reads {source.name}, whose output is 32 bits wide, and layers read only 8."
                    raise NoFitError(self._next_layer_name(node), cause, "Make that layer narrow, and train again.")

    # One method for each kind of node. Each returns how a later layer reads the node's result.

    def _fuse_weighted(self, node: Node, op: ops.Weighted) -> LayerInput:
        name = _name_of(node)
        if runs_in_software(node):
            raise NoFitError(name, "it runs in software, not on the chip.", "Use ai8x.Linear, and train again.")
        if isinstance(op, ops.Conv) and len({size for pair in op.padding for size in pair}) > 1:
            cause = f"its padding is {op.padding}, and the chip pads all sides alike."
            raise NoFitError(name, cause, "Pad evenly, and train again.")

        if isinstance(op, ops.Linear):  # it flattens whatever shape is stored
            pending = self._operand(node.inputs[0])
            shape: Shape = (len(op.weight), 1, 1)
        else:
            pending = self._shaped_operand(node)
            shape = as_image(node.value.shape)
        if not self._limits.can_add_weights(pending, op):
            pending = self._store(pending).as_input
        layer = self._add_layer(name, pending, shape)
        layer.op = op
        layer.weights_key = self._weights_key(node)

        channels_of_full_passes = passes_for(pending.channels) * processor_count(pending.channels)
        if layer.flattens and pending.channels != channels_of_full_passes:
            cause = f"it flattens {pending.channels} channels, and the chip flattens only whole passes."
            remedy = f"Give the layer before it {channels_of_full_passes} channels, or pool to 1x1."
            raise NoFitError(name, cause, remedy)
        return layer.as_input

    def _fuse_pooling(self, node: Node, op: ops.Pool) -> LayerInput:
        pending = self._shaped_operand(node)
        # The chip has one stride and one dilation for both axes. A 1D window has one column.
        stride = max(op.stride)
        dilation = max(op.dilation)
        pool = replace(op, window=(*op.window, 1)[:2], stride=(stride, stride), dilation=(dilation, dilation))
        if pool.area == 1 and stride == 1:
            return pending
        if pool.infer(ops.Value(pending.pooled_shape)).shape != as_image(node.value.shape):
            cause = f"it takes steps of {op.stride}, and the chip takes the same on both axes."
            remedy = "Use one stride for both axes, and train again."
            raise NoFitError(self._next_layer_name(node), cause, remedy)
        if dilation != 1 and pool.window != (2, 2):
            cause = "the generator gets dilated pooling wrong for windows other than 2x2."
            raise NoFitError(_name_of(node), cause, "Pool without dilation, and train again.")
        if not self._limits.can_add_pooling(pending, pool):
            pending = self._store(pending).as_input
        return replace(pending, pool=pool, pool_first=not pending.eltwise)

    def _fuse_eltwise(self, node: Node, op: ops.Elementwise) -> LayerInput:
        operands = [self._operand(tensor) for tensor in node.inputs]
        if self._are_pooled_alike(node, operands):
            sources = tuple(operand.sources[0] for operand in operands)
            with_pooling = LayerInput(sources, operands[0].shape, eltwise=op.kind, pool=operands[0].pool)
            if not self._limits.eltwise_must_stand_alone(with_pooling):
                return with_pooling
        parts = self._in_one_shape(node, [self._store(operand) for operand in operands])
        return LayerInput(tuple(parts), parts[0].shape, eltwise=op.kind)

    def _are_pooled_alike(self, node: Node, operands: list[LayerInput]) -> bool:
        """Whether all operands are stored tensors of one shape with the same pooling, which nothing else uses."""
        first = operands[0]
        if first.pool is None:
            return False
        for operand in operands:
            only_pooled = replace(operand.sources[0].as_input, pool=first.pool)
            if operand != only_pooled or operand.shape != first.shape:
                return False
        for pooled in node.inputs:
            unpooled = self._graph.by_name[pooled].inputs[0]
            if self._use_count(pooled) != 1 or self._use_count(unpooled) != 1:
                return False
        return True

    def _fuse_concatenation(self, node: Node) -> LayerInput:
        operands = [self._operand(tensor) for tensor in node.inputs]
        parts: list[PlannedLayer] = []
        for operand in operands:
            has_nothing_pending = operand == LayerInput(operand.sources, operand.shape)
            if has_nothing_pending:  # if it is a concatenation itself, its parts become parts of this one
                parts += operand.sources
            else:
                parts.append(self._store(operand))
        # The generator needs parts of equal channels. Storing the inner concatenations whole may give it that.
        parts_differ = len({part.channels for part in parts}) > 1
        operands_are_equal = len({operand.pooled_shape for operand in operands}) == 1
        if parts_differ and operands_are_equal:
            parts = [self._store(operand) for operand in operands]
        parts = self._in_one_shape(node, parts)
        channels, *sizes = parts[0].shape
        return LayerInput(tuple(parts), (channels * len(parts), *sizes))

    def _in_one_shape(self, node: Node, parts: list[PlannedLayer]) -> list[PlannedLayer]:
        """If the parts that a node joins are stored in different shapes, copy them into the shape that it sees."""
        if len({part.shape for part in parts}) == 1:
            return parts
        shape = as_image(self._graph.operand(node).shape)
        if any(part.channels != shape[0] for part in parts):
            shapes = " and ".join(str(part.shape) for part in parts)
            cause = f"it joins tensors of shapes {shapes}, and the generator takes only equal ones."
            raise NoFitError(self._next_layer_name(node), cause, "Give the parts one width, and train again.")
        return [part if part.shape == shape else self._store(self._reshaped(part, shape)) for part in parts]

    def _is_row_crop(self, node: Node, op: ops.Take) -> bool:
        """`in_crop` keeps a run of rows, and must drop at least the last."""
        is_run_of_rows = op.axis == 1 and op.as_slice is not None and op.as_slice.step == 1
        return is_run_of_rows and op.indices[-1] != self._graph.operand(node).shape[1] - 1

    def _fuse_crop(self, node: Node, op: ops.Take) -> LayerInput:
        last_row = self._graph.operand(node).shape[1] - 1
        uncropped = self._store(self._shaped_operand(node))
        cropped = self._reshaped(uncropped, as_image(node.value.shape))
        return replace(cropped, crop=(op.indices[0], last_row - op.indices[-1]))

    def _fuse_relu(self, node: Node) -> LayerInput:
        pending = self._operand(node.inputs[0])
        if self._limits.eltwise_must_stand_alone(pending):
            pending = self._store(pending).as_input
        operand_name = self._names.get(pending) or pending.sources[0].name
        layer = self._add_layer(f"{operand_name}_relu", pending, pending.pooled_shape)
        layer.make_identity("only a convolution has a ReLU", relu=True)
        return layer.as_input

    # Reading and storing

    def _add_layer(self, name: str, layer_input: LayerInput, shape: Shape) -> PlannedLayer:
        layer = PlannedLayer(name, layer_input, shape)
        self.layers.append(layer)
        return layer

    def _store(self, pending: LayerInput) -> PlannedLayer:
        """The layer that has the result of this pending work in memory. One is added if there is none yet."""
        if pending.is_plain:
            return pending.sources[0]
        if pending not in self._stored_by:
            layer = self._add_layer(self._names.get(pending, "copy"), pending, pending.pooled_shape)
            reason = self._limits.why_no_passthrough(pending)
            if reason:
                layer.make_identity(reason)
            self._stored_by[pending] = layer
        return self._stored_by[pending]

    def _operand(self, tensor: str) -> LayerInput:
        """How to read a tensor. Pending work that has been stored since is not done again."""
        pending = self._pending[tensor]
        return self._stored_by[pending].as_input if pending in self._stored_by else pending

    def _shaped_operand(self, node: Node) -> LayerInput:
        """How to read the node's operand, in the shape that the node sees."""
        pending = self._operand(node.inputs[0])
        shape = as_image(self._graph.operand(node).shape)
        if shape == pending.pooled_shape:
            return pending
        if len(shape) > 3 or shape[0] != pending.channels:
            cause = (
                f"its input is reshaped from {pending.pooled_shape} to {shape}, which moves values between channels."
            )
            raise NoFitError(_name_of(node), cause, "Keep the number of channels in that reshape, and train again.")
        return self._reshaped(self._store(pending), shape)

    def _reshaped(self, source: PlannedLayer, shape: Shape) -> LayerInput:
        """How to read a stored tensor in another shape. The first layer cannot do that, so a copy may come first."""
        if source.is_network_input and not self.layers:
            source = self._add_layer("input_copy", source.as_input, source.shape)
            source.why_added = "a copy, as the first layer must read the input as it is loaded"
        return LayerInput((source,), shape, is_reshaped=True)

    # Questions about the graph

    def _use_count(self, tensor: str) -> int:
        """How often a tensor is read or put out, reshaped or not."""
        count = sum(output.tensor == tensor for output in self._graph.outputs)
        for reader in self._graph.readers(tensor):
            count += self._use_count(reader.name) if isinstance(reader.op, ops.Reshape) else 1
        return count

    def _next_layer_name(self, node: Node) -> str:
        """For an error about glue: the first of the model's layers that it feeds, which the user knows by name."""
        while node.layer is None and self._graph.readers(node.name):
            node = self._graph.readers(node.name)[0]
        return _name_of(node)


def _name_of(node: Node) -> str:
    return node.layer or node.name.lstrip("/")
