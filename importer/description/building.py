"""A graph builder for descriptions, which notes a shape that does not fit and goes on.

`diff` needs as much of the graph as can be built, since the cause of a wrong shape often lies in an earlier layer. So
an operation that refuses its operand becomes a misfit of the current layer, and its result gets the likeliest shape.
"""

import math
from collections.abc import Mapping, Sequence

from bittrue.files import InputError, values
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.ops import Value
from bittrue.importer.description import operations
from bittrue.importer.description.misfits import Misfit
from bittrue.targets.max7800x.description import Layer

CHECK_SIZES = "Check the input's shape, and the pad, pooling and in_sequences up to here."


class DescriptionBuilder(GraphBuilder):
    current_layer: Layer  # the one that is being built, at which misfits are noted

    def __init__(self, input_shape: Shape, limit_sizes: bool) -> None:
        """Without `limit_sizes`, a tensor may be too large to compute. Such a graph can still be inspected."""
        super().__init__([Value(input_shape)])
        self.misfits: list[Misfit] = []
        self.keys: dict[str, str] = {}  # each weighted layer's name in the checkpoint, by its label
        self._limit_sizes = limit_sizes
        self._shapes_have_fitted = True

    def note_misfit(self, key: str, cause: str, remedy: str) -> None:
        """`key` is the current layer's key that is at fault."""
        self.misfits.append(Misfit(self.current_layer, self.current_layer.line_of(key), cause, remedy))

    def note_wrong_shape(self, key: str, cause: str, remedy: str = CHECK_SIZES) -> None:
        """Only the first is noted, since later ones follow from it."""
        if self._shapes_have_fitted:
            self.note_misfit(key, cause, remedy)
        self._shapes_have_fitted = False

    def infer(self, op: ops.Op, inputs: Sequence[str]) -> Value:
        try:
            value = super().infer(op, inputs)
            if self._limit_sizes:
                values.check_size(value.shape)
            return value
        except InputError as error:
            operand_shape = self.shape_of(inputs[0])
            if isinstance(op, ops.Weighted):
                self._note_refusal_by_weights(error)
                return Value((len(op.weight), *operand_shape[1:]))
            self.note_wrong_shape("in_sequences", error.cause)
            return Value(operand_shape)

    def _note_refusal_by_weights(self, error: InputError) -> None:
        layer = self.current_layer
        key = "groups" if layer.groups > 1 else "in_sequences"
        if error.subject == "operand":  # the layer may have been given another one's weights
            cause = f"with the weights of {self.keys[layer.label]}, it {error.cause}"
            self.note_wrong_shape(key, cause, f"{CHECK_SIZES} {operations.IN_ORDER}.")
        else:
            self.note_wrong_shape(key, error.cause)

    def shape_of(self, tensor: str) -> Shape:
        return self.values[tensor].shape

    def add_stage(self, steps: Mapping[str, ops.Op], inputs: Sequence[str], stage: str | None = None) -> str:
        """Add a layer of the graph. One layer of a description can take several: the last has no `stage` name."""
        label = self.current_layer.label
        return self.add_layer(f"{label}/{stage}" if stage else label, steps, inputs)

    def sliced(self, tensor: str, axis: int, indices: range) -> str:
        return self.add(ops.Take(axis, tuple(indices)), [tensor])

    def reshaped(self, tensor: str, shape: Shape) -> str:
        return tensor if shape == self.shape_of(tensor) else self.add(ops.Reshape(shape), [tensor])

    def flattened(self, tensor: str) -> str:
        return self.reshaped(tensor, (math.prod(self.shape_of(tensor)),))

    def with_spatial_axes(self, tensor: str, axes: int) -> str:
        """Add or drop axes of size 1. To the chip, (C,) is (C, 1, 1), and (C, L) is (C, L, 1)."""
        shape = self.shape_of(tensor)
        dropped_sizes = shape[1 + axes :]
        if math.prod(dropped_sizes) > 1:
            cause = f"a {self.current_layer.operation} layer cannot take its input of shape {shape}."
            self.note_wrong_shape("flatten", cause, "Reshape it with in_dim." if axes else "Add flatten: true.")
        return self.reshaped(tensor, (*shape, 1, 1)[: 1 + axes])
