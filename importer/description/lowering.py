"""Working through a description: each layer as nodes of a graph.

A misfit is noted and the work goes on where it can, so that `diff` finds the cause of a shape that breaks later.
"""

import math
from collections.abc import Mapping, Sequence

from bittrue.files import InputError, values
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Output, State, input_name
from bittrue.graph.ops import Value
from bittrue.importer.description import operations
from bittrue.importer.description.misfits import Misfit, MisfitError, contradictions
from bittrue.importer.description.weight_sources import Parameters, WeightSource
from bittrue.layers.setting import Setting
from bittrue.targets.max7800x.described import StoredWeights
from bittrue.targets.max7800x.description import BUFFER, INPUT, Layer

_CHECK_SIZES = "Check the input's shape, and the pad, pooling and in_sequences up to here."


class Lowering(GraphBuilder):
    """Builds a description's graph. A rolling buffer becomes the graph's state, which starts as zeros."""

    def __init__(self, weights: WeightSource, shape: Shape, setting: Setting) -> None:
        description = self.description = weights.description
        frames = [(description.buffer.channels, description.buffer.frames)] if description.buffer else []
        super().__init__([Value(shape)])
        self.reads: dict[int, list[str]] = {}
        self.stored: dict[int, StoredWeights] = {}
        self.weights, self.shape, self._setting = weights, shape, setting
        self.device = setting.chip
        self.origins: dict[str, Layer] = {}  # of each node
        self.keys: dict[str, str] = {}  # each weighted layer's name in the checkpoint
        self.misfits: list[Misfit] = []
        self.is_complete = False
        self.final_scales: dict[str, float] = {}  # as the checkpoint has them, by layer
        self._taken: dict[int, Parameters] = {}
        self._shapes_hold = True
        self.buffer_states = [self._zeros(x) for x in frames]
        try:
            for layer in description.layers:
                self._layer = layer  # at which misfits are noted
                first = len(self.nodes)
                try:
                    self._build(layer)
                    self._roll(layer)
                finally:
                    self.origins |= {node.name: layer for node in self.nodes[first:]}
            self.is_complete = True
        except MisfitError as error:
            # Weights of another kind than the operation explain why its input did not suit it.
            self.misfits = [*(x for x in self.misfits if x.layer is not error.misfit.layer), error.misfit]
        outputs = [x.label for x in description.layers if x.output and x.label in self.values]
        states = [State(self.buffer_states[0], self.buffer_states[-1])] if self.buffer_states else []
        self.graph = self.finish(map(Output, outputs), states)

    def _zeros(self, shape: Shape) -> str:
        """Made of the input, since no chip layer gives a constant. Golden sets have recorded these steps."""
        values.check_size(shape)
        flat = self._reshaped(input_name(0), (math.prod(self._shape(input_name(0))),))
        return self._reshaped(
            self._glue(ops.Clamp(0, 0), self._glue(ops.Take(0, (0,) * math.prod(shape)), flat)), shape
        )

    def _frames(self, start: int, stop: int | None = None) -> str:
        state = self.buffer_states[-1]
        return self._glue(ops.Take(1, tuple(range(self._shape(state)[1])[start:stop])), state)

    def _roll(self, layer: Layer) -> None:
        """A shift leaves the last frames as they were, until an insert replaces them."""
        if not (count := layer.buffer_shift or layer.buffer_insert):
            return
        (channels, frames), shape = self._shape(self.buffer_states[-1]), self._shape(layer.label)
        wanted = (channels, frames - count if layer.buffer_shift else count)
        if (shape[0], math.prod(shape[1:])) != wanted or count > frames:
            cause = f"it puts out shape {shape}, and the buffer of {(channels, frames)} takes {wanted} from it."
            raise MisfitError(layer, "buffer_shift" if layer.buffer_shift else "buffer_insert", cause, _CHECK_SIZES)
        new = self._reshaped(layer.label, wanted)
        if count < frames:
            parts = (new, self._frames(-count)) if layer.buffer_shift else (self._frames(0, -count), new)
            new = self._glue(ops.Concat(1), *parts)
        self.buffer_states.append(new)

    def _source(self, layer: Layer, index: int) -> str:
        if index != BUFFER:
            return input_name(0) if index == INPUT else self.description.layers[index].label
        if layer.buffer_shift >= self._shape(self.buffer_states[-1])[1]:
            raise MisfitError(layer, "buffer_shift", "it shifts every frame out of the buffer.", "Shift by less.")
        return self._frames(layer.buffer_shift) if layer.buffer_shift else self.buffer_states[-1]

    def _note(self, key: str, cause: str, remedy: str) -> None:
        self.misfits.append(Misfit(self._layer, self._layer.line_of(key), cause, remedy))

    def _break(self, key: str, cause: str, remedy: str = _CHECK_SIZES) -> None:
        """Note a shape that does not fit. Later ones follow from the first."""
        if self._shapes_hold:
            self._note(key, cause, remedy)
        self._shapes_hold = False

    def _shape(self, tensor: str) -> Shape:
        return self.values[tensor].shape

    def infer(self, op: ops.Op, inputs: Sequence[str]) -> Value:
        try:
            value = super().infer(op, inputs)
            if self._setting.enforce_limits:  # or else it is only inspected
                values.check_size(value.shape)
            return value
        except InputError as error:
            key, first, cause, remedy = "in_sequences", self._shape(inputs[0]), error.cause, _CHECK_SIZES
            if isinstance(op, ops.Weighted):
                key, first = "groups" if self._layer.groups > 1 else key, (len(op.weight), *first[1:])
                if error.subject == "operand":
                    cause = f"with the weights of {self.keys[self._layer.label]}, it {cause}"
                    remedy = f"{remedy} {operations.IN_ORDER}."
            self._break(key, cause, remedy)
            return Value(first)

    def _glue(self, op: ops.Op, *inputs: str) -> str:
        return self.add(op, inputs)

    def _call(self, step: str | None, steps: Mapping[str, ops.Op], *inputs: str) -> str:
        return self.add_layer(self._layer.label + (f"/{step}" if step else ""), steps, inputs)

    def _reshaped(self, x: str, shape: Shape) -> str:
        return x if shape == self._shape(x) else self._glue(ops.Reshape(shape), x)

    def _with_axes(self, x: str, axes: int) -> str:
        """To the chip, (C,) is (C, 1, 1), and (C, L) is (C, L, 1)."""
        channels, *sizes = shape = self._shape(x)
        if math.prod(sizes[axes:]) > 1:
            remedy = "Add flatten: true." if not axes else "Reshape it with in_dim."
            self._break("flatten", f"a {self._layer.operation} layer cannot take its input of shape {shape}.", remedy)
        return self._reshaped(x, (channels, *sizes, 1, 1)[: axes + 1])

    def _operands(self, layer: Layer) -> list[str]:
        sources = [self._source(layer, index) for index in layer.in_sequences]
        for source in (self.description.layers[i] for i in layer.in_sequences if i >= 0):
            if source.has_weights and source.output_width == 32:
                cause = f"its output is 32 bits wide, and layer {layer.label} reads it. Layers read only 8."
                self.misfits.append(Misfit(source, source.line_of("output_width"), cause, "Set output_width: 8."))
        axes = max(len(self._shape(x)) for x in sources) - 1
        parts = [self._with_axes(x, axes) for x in sources]
        shapes = [self._shape(x) for x in parts]
        if not layer.eltwise:
            if len({shape[1:] for shape in shapes}) > 1 and layer.in_dim and len({shape[0] for shape in shapes}) == 1:
                rows = (self._reshaped(x, (shape[0], math.prod(shape[1:]))) for x, shape in zip(parts, shapes))
                return [self._glue(ops.Concat(1), *rows)]  # along the length
            if len({shape[1:] for shape in shapes}) > 1:
                self._break("in_sequences", f"it concatenates shapes {shapes}, which differ in more than channels.")
            return parts if len(parts) == 1 else [self._glue(ops.Concat(0), *parts)]
        if layer.in_sequences == (INPUT,) and not shapes[0][0] % layer.operands:  # the operands come stacked
            size = shapes[0][0] // layer.operands
            return [self._glue(ops.Take(0, tuple(range(at, at + size))), *parts) for at in range(0, shapes[0][0], size)]
        if len(parts) != layer.operands:
            cause = f"its {layer.eltwise} has {layer.operands} operands, and it reads {len(parts)} layer(s)."
            remedy = f"Set operands: {len(parts)}." if 1 < len(parts) <= 16 else "List them in in_sequences."
            self._note("operands" if "operands" in layer.lines else "in_sequences", cause, remedy)
        return parts

    def _prepared(self, layer: Layer, x: str) -> str:
        """One operand, cropped and reshaped."""
        shape, (first, last) = self._shape(x), layer.in_crop
        if first + last >= (rows := (*shape, 1)[1]):
            self._break("in_crop", f"in_crop drops {first + last} rows of {rows}.", "Drop fewer.")
        elif first or last:
            x = self._glue(ops.Take(1, tuple(range(first, rows - last))), x)
        count, channels = math.prod(self._shape(x)), shape[0]
        if layer.in_dim and count % math.prod(layer.in_dim):
            self._break("in_dim", f"in_dim is {list(layer.in_dim)}, and its input has shape {self._shape(x)}.")
        elif layer.in_dim:
            channels = count // math.prod(layer.in_dim)
            x = self._reshaped(x, (channels, *layer.in_dim))
        if layer.in_channels not in (None, channels) and not layer.flatten:
            cause = f"in_channels is {layer.in_channels}, and its input has shape {self._shape(x)}."
            self._break("in_channels", cause, f"Set in_channels: {channels}, or reshape the input with in_dim.")
        axes = operations.AXES.get(layer.operation)
        return self._with_axes(x, axes) if axes and not layer.flatten else x

    def _pooled(self, step: str | None, layer: Layer, x: str) -> str:
        axes = min(len(self._shape(x)) - 1, 2) or 2
        return self._call(
            step, {"pool": operations.pooling(layer, axes, self._setting.round_avg)}, self._with_axes(x, axes)
        )

    def _parameters(self, layer: Layer, x: str) -> Parameters:
        """A layer with a `weight_source` has that one's total shift, whatever its own keys say."""
        owner, chip = self.description.sharing(layer)[-1], self._setting.chip
        if owner.index not in self._taken:
            taken = self.weights.take(owner, self._shape(x)[0], operations.kernel_of(owner))
            self._taken[owner.index] = self.weights.as_generated(owner, taken, chip)
        parameters = self._taken[owner.index]
        bits = parameters.bits if owner is layer else 1 if layer.quantization == "binary" else layer.quantization or 8
        binary = (
            bits == 1 and chip.binary_weights and layer.quantization != 1 and bool((abs(parameters.weight) == 1).all())
        )
        shift = int(parameters.output_shift) + 8 - parameters.bits
        self.stored[layer.index] = StoredWeights(bits, binary, shift, parameters.weight.ndim)
        if owner is not layer and layer.output_shift not in (None, shift - 8 + bits):
            self.weights.cautions[layer.index] = (
                f"{self.description.path}:{layer.line_of('output_shift')}: layer {layer.label}: the generator ignores "
                f"output_shift beside weight_source, and takes the shift of layer {owner.label}."
            )
        if (
            bits < parameters.bits
            and not binary
            and not -(2 ** (bits - 1)) <= parameters.weight.min() <= parameters.weight.max() < 2 ** (bits - 1)
        ):
            self._note("quantization", f"the weights of layer {owner.label} do not fit {bits} bits.", "Remove it.")
        self.keys[layer.label], self.final_scales[layer.label] = parameters.key, parameters.final_scale
        return parameters

    def _build(self, layer: Layer) -> None:
        self.misfits += contradictions(layer)
        x, *others = self.reads[layer.index] = [self._prepared(layer, operand) for operand in self._operands(layer)]
        pending = operations.pools(layer)
        if layer.eltwise and others:
            if pending and layer.pool_first:
                x, *others = (self._pooled(f"pool{i}", layer, operand) for i, operand in enumerate((x, *others)))
                pending = False
            step = layer.eltwise if pending or layer.has_weights else None
            x = self._call(step, {"op": ops.Elementwise.saturating(layer.eltwise)}, x, *others)
        if not layer.has_weights:
            if pending:
                self._pooled(None, layer, x)
            elif x != layer.label:
                self._call(None, {}, x)
            if layer.out_channels not in (None, channels := self._shape(layer.label)[0]):
                self._break("out_channels", f"out_channels is {layer.out_channels}, and it puts out {channels}.")
            return
        if layer.flatten or layer.operation == "linear":
            x, pending = self._pooled("pooled", layer, x) if pending else x, False
            shape = self._shape(x)
            if layer.flatten and layer.in_channels not in (None, shape[0], math.prod(shape)):
                self._break("in_channels", f"in_channels is {layer.in_channels}, and it flattens a shape of {shape}.")
            x = self._reshaped(x, (math.prod(shape),)) if layer.flatten else x
            x = self._with_axes(x, operations.AXES[layer.operation])
        axes, (chip, round_avg) = operations.AXES[layer.operation], (self._setting.chip, self._setting.round_avg)
        op = operations.weighted(layer, self._parameters(layer, x), chip, self.misfits)
        if axes and layer.groups > 1 and not chip.depthwise and self._setting.enforce_limits:
            remedy = "Depthwise layers need the MAX78002: --device MAX78002."
            self._note("groups", f"groups is {layer.groups}, and the {chip.name} has none.", remedy)
        steps: dict[str, ops.Op] = {"pool": operations.pooling(layer, axes, round_avg)} if pending else {}
        self._call(None, {**steps, "op": op}, x)
