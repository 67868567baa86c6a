"""Rewriting a trace so that every tensor has the batch axis first.

Sequence models move that axis, as in (time, batch, features), and merge it with others, as in (batch * heads, time,
features). Such a tensor is replaced by one that has each input's values together, in the sequence in which they were.
Each call on it is replaced by one that does the same to that tensor.

Where the inputs lie in a tensor is told by its *run*: the flattened tensor holds so many values of the first input,
then as many of the second, and so on, again and again. In a trace of a single input, no call can mix inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.from_torch.node_builder import Refusal, function_name
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.layers.capture import movement
from bittrue.layers.capture.tracing import Ref, Step, Trace, leaves, map_leaves, tensors_in

MIXES_BATCH = "moves values along the batch axis. Keep that axis first, and treat each input alone."
_ACROSS_BATCH = (
    "works across the inputs of a batch, which the model takes along its first axis. Use batch_first=True or a "
    "transposition ahead of it, and check that no reshape mixes the inputs."
)
_NEEDS_BATCH_FIRST = (
    "needs the batch alone on its first axis. Transpose its input so, or call it on each step and stack the results."
)
_JOINS = ("cat", "concat", "concatenate", "stack")
_ALONG_AXES = (
    *_JOINS,
    "softmax",
    "log_softmax",
    "glu",
    "mean",
    "sum",
    "amax",
    "amin",
    "max",
    "min",
    "argmax",
    "var",
    "std",
)
_ON_CHANNELS = ("conv", "pool", "norm", "prelu", "pad", "interpolate")  # parts of these functions' names
_LARGE_BATCH = 2**20


@dataclass
class BatchFirstTrace:
    trace: Trace
    refused: dict[Step, str] = field(default_factory=dict)  # the cause and the remedy, for steps that have no such form
    misplaced_outputs: dict[int, int] = field(default_factory=dict)  # the axis that holds the batch, by output


@dataclass(frozen=True)
class _Place:
    """Where the batch is among a call's tensors, whose last axes are aligned as in broadcasting."""

    axis: int  # counted from the end, so it is negative
    size: int  # of that axis
    inner: int  # how many neighbouring positions along it belong to one input


def with_batch_first(traced: Trace) -> BatchFirstTrace:
    rewriter = _Rewriter(traced)
    for step in traced.upstream(traced.outputs):
        rewriter.rewrite(step)
    return rewriter.finish()


def _only_moves(step: Step) -> bool:
    return step.name in ("t", "T") or movement.only_moves(step)


def _dims(step: Step) -> list[int] | None:
    """The axes that the call works along, counted from the end. None for a call that names none."""
    function = function_name(step)
    if function not in _ALONG_AXES:
        return None
    dims = list(leaves(step.argument(1, "dim", step.kwargs.get("axis", 0 if function in _JOINS else None))))
    if not dims or not all(isinstance(dim, int) for dim in dims):
        return None
    rank = max(len(step.inputs[0].shape) + (function == "stack"), 1)
    return [dim % rank - rank for dim in dims]


def _axes_used_whole(step: Step) -> int:
    """How many last axes a call without a `dim` does not treat position by position."""
    function = function_name(step)
    if function == "matmul":
        right = step.argument(1, "other")
        return 1 if isinstance(right, Tensor) and right.ndim == 2 else 2
    return 1 if function in ("linear", "unit_rows") else 0


class _Rewriter:
    def __init__(self, traced: Trace) -> None:
        self._old = traced
        self._batch = traced.inputs[0].shape[0]
        self._result = BatchFirstTrace(Trace(traced.inputs, escapes=traced.escapes))
        self._new: dict[Ref, Ref] = {tensor: tensor for tensor in traced.inputs}
        self._runs: dict[Ref, int] = {}  # of the tensors whose first axis is not just the batch
        self._lost: set[Ref] = set()  # the results of refused calls, in which no batch axis is known

    def finish(self) -> BatchFirstTrace:
        for index, tensor in enumerate(self._old.outputs):
            if tensor is not None and tensor in self._runs:
                self._result.misplaced_outputs[index] = len(tensor.shape) + self._place(tensor).axis
            self._result.trace.outputs.append(tensor and self._in_old_shape(tensor))
        return self._result

    def rewrite(self, step: Step) -> None:
        is_plain = not any(tensor in self._runs for tensor in step.inputs)
        if not self._lost.isdisjoint(step.inputs) or (is_plain and self._keeps_batch_first(step)):
            self._copy(step)
            return
        try:
            if movement.is_copy(step):
                self._bind(step.outputs[0], self._new[step.inputs[0]], self._run(step.inputs[0]))
            elif _only_moves(step):
                self._rewrite_move(step)
            elif step.name == "look_up":
                self._rewrite_look_up(step)
            elif _dims(step):
                self._rewrite_along_axes(step)
            else:
                self._rewrite_by_position(step)
        except Refusal as refusal:
            copy = self._copy(step)
            if not is_plain:  # otherwise the call's own rule says what is wrong with it
                self._result.refused[copy] = str(refusal)

    def _keeps_batch_first(self, step: Step) -> bool:
        """For a call whose operands have it first."""
        if _only_moves(step):
            return movement.moves(step) is not None
        result = step.outputs[0]
        dims = _dims(step)
        if dims:
            first_axis = -max(len(tensor.shape) for tensor in (*step.inputs, result))
            return first_axis not in dims
        has_one_rank = all(len(tensor.shape) == len(result.shape) for tensor in step.inputs)
        return has_one_rank and result.shape[:1] == (self._batch,)

    # Where the batch is

    def _run(self, tensor: Ref) -> int:
        return self._runs.get(tensor, math.prod(tensor.shape[1:]))

    def _place_in(self, shape: Shape, run: int) -> _Place:
        for axis in range(-len(shape), 0):
            inner, rest = divmod(run, math.prod(shape[axis:][1:]))
            if inner and not rest and shape[axis] % (inner * self._batch) == 0:
                return _Place(axis, shape[axis], inner)
        raise Refusal(MIXES_BATCH)

    def _place(self, tensor: Ref) -> _Place:
        return self._place_in(tensor.shape, self._run(tensor))

    def _common_place(self, shapes: Sequence[Shape], operands: Sequence[Ref], used: Sequence[int]) -> _Place:
        """`shapes` are those of the operands, and `used` the axes that the call works along."""
        if self._batch == 1:  # any axis of size 1 will do, and so will a further one in front
            rank = max(map(len, shapes))
            free = [axis for axis in range(-rank, 0) if axis not in used]
            ones = [axis for axis in free if all(shape[axis:][:1] == (1,) or len(shape) < -axis for shape in shapes)]
            return _Place(ones[0] if ones else -rank - 1, size=1, inner=1)
        places = {self._place_in(shape, self._run(tensor)) for shape, tensor in zip(shapes, operands)}
        if len(places) > 1 or next(iter(places)).axis in used:
            raise Refusal(_ACROSS_BATCH)
        return places.pop()

    def _for_one_input(self, shape: Shape, place: _Place) -> Shape:
        """The shape without the batch. Its axis is dropped, unless it holds something else too."""
        if len(shape) < -place.axis:
            return shape
        sizes = list(shape)
        sizes[place.axis] = max(shape[place.axis] // self._batch, 1)
        if place.size == self._batch:
            del sizes[place.axis]
        return tuple(sizes)

    def _constant_for_one_input(self, constant: Tensor, place: _Place) -> Tensor:
        shape = self._for_one_input(tuple(constant.shape), place)
        if constant.ndim >= -place.axis and constant.shape[place.axis] > 1:
            by_input = constant.movedim(place.axis, 0).unflatten(0, (-1, self._batch, place.inner))
            if not bool((by_input == by_input[:, :1]).all()):
                raise Refusal("has a constant that differs along the batch axis. Treat each input alike.")
            constant = by_input[:, 0].flatten(0, 1).movedim(0, place.axis)
        return constant.reshape(shape)

    # The new trace

    def _bind(self, old: Ref, new: Ref, run: int) -> None:
        self._new[old] = new
        is_first = old.shape[:1] == (self._batch,) and (self._batch == 1 or run == math.prod(old.shape[1:]))
        if not is_first:
            self._runs[old] = run

    def _add(self, like: Step, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], **changes: Any) -> Step:
        step = replace(like, **changes)
        step.outputs = [Ref(shape, dtype, step) for shape, dtype in zip(shapes, dtypes)]
        self._result.trace.steps.append(step)
        return step

    def _move(self, like: Step, function: Callable[..., Tensor], tensor: Ref, *args: Any, shape: Shape) -> Ref:
        call = {"name": function.__name__, "target": function, "args": (tensor, *args), "kwargs": {}}
        return self._add(like, [(self._batch, *shape)], [tensor.dtype], **call).outputs[0]

    def _reshaped(self, like: Step, tensor: Ref, shape: Shape) -> Ref:
        if tensor.shape[1:] == shape:
            return tensor
        return self._move(like, torch.reshape, tensor, (self._batch, *shape), shape=shape)

    def _in_old_shape(self, leaf: Any) -> Any:
        """The new tensor for a traced one, in the shape that it had if the batch was first there."""
        if not isinstance(leaf, Ref):
            return leaf
        if leaf in self._runs or leaf in self._lost or leaf.step is None:
            return self._new[leaf]
        return self._reshaped(leaf.step, self._new[leaf], leaf.shape[1:])

    def _copy(self, step: Step) -> Step:
        args, kwargs = map_leaves(self._in_old_shape, (step.args, step.kwargs))
        shapes = [tensor.shape for tensor in step.outputs]
        copy = self._add(step, shapes, [tensor.dtype for tensor in step.outputs], args=args, kwargs=kwargs)
        self._new.update(zip(step.outputs, copy.outputs))
        self._lost.update(tensor for tensor in step.outputs if tensor.shape[:1] != (self._batch,))
        return copy

    def _add_call(self, step: Step, args: Any, kwargs: Any, place: _Place) -> None:
        """Add the call with these arguments. `place` is that of the batch in its old results."""
        shapes = [(self._batch, *self._for_one_input(tensor.shape, place)) for tensor in step.outputs]
        new = self._add(step, shapes, [tensor.dtype for tensor in step.outputs], args=args, kwargs=kwargs)
        for old, result in zip(step.outputs, new.outputs):
            self._bind(old, result, run=place.inner * math.prod(old.shape[place.axis :][1:]))

    # The kinds of calls

    def _rewrite_by_position(self, step: Step) -> None:
        """An element-wise call, a linear layer or a matrix product."""
        function = function_name(step)
        result_shape = step.outputs[0].shape
        whole_axes = _axes_used_whole(step)
        data = [leaf for leaf in leaves((step.args, step.kwargs)) if isinstance(leaf, Ref | Tensor)]
        if whole_axes == 1:  # the other tensors are parameters
            data = data[:1]
        elif function == "recurrence":
            raise Refusal(_ACROSS_BATCH)
        elif any(part in function for part in _ON_CHANNELS):
            raise Refusal(_NEEDS_BATCH_FIRST)
        outer_shapes = [tuple(tensor.shape)[: len(tensor.shape) - whole_axes] for tensor in data]
        try:
            fits = np.broadcast_shapes(*outer_shapes) == result_shape[: len(result_shape) - whole_axes]
        except ValueError:
            fits = False
        if not fits:
            raise Refusal(_NEEDS_BATCH_FIRST)

        shapes = [result_shape] if self._batch == 1 else [tensor.shape for tensor in step.inputs]
        place = self._common_place(shapes, step.inputs, used=range(-whole_axes, 0))
        rank = len(self._for_one_input(result_shape, place))

        def operand(leaf: Any) -> Any:
            if not any(leaf is tensor for tensor in data):
                return self._in_old_shape(leaf)
            if isinstance(leaf, Tensor):
                return self._constant_for_one_input(leaf, place)
            shape = self._for_one_input(leaf.shape, place)
            return self._reshaped(step, self._new[leaf], (1,) * (rank - len(shape)) + shape)

        args, kwargs = map_leaves(operand, (step.args, step.kwargs))
        self._add_call(step, args, kwargs, place)

    def _rewrite_look_up(self, step: Step) -> None:
        """An embedding puts a row in the place of each index."""
        indices, table = step.args
        if isinstance(table, Ref):
            raise Refusal(MIXES_BATCH)
        shape = (*self._new[indices].shape, *table.shape[1:])
        new = self._add(step, [shape], [table.dtype], args=(self._new[indices], table))
        self._bind(step.outputs[0], new.outputs[0], run=self._run(indices) * math.prod(table.shape[1:]))

    def _rewrite_along_axes(self, step: Step) -> None:
        """A reduction, a softmax or a concatenation. A stack is a concatenation of parts with a further axis."""
        function = function_name(step)
        dims = _dims(step) or []
        joins = function in _JOINS
        data = list(step.argument(0, "tensors")) if joins else step.inputs[:1]

        def full_shape(tensor: Ref | Tensor) -> Shape:
            sizes = list(tensor.shape)
            if function == "stack":
                sizes.insert(len(sizes) + 1 + dims[0], 1)
            return tuple(sizes)

        traced = [tensor for tensor in data if isinstance(tensor, Ref)]
        shapes = [full_shape(tensor) for tensor in traced]
        place = self._common_place(shapes, traced, used=dims)
        operands: list[Ref | Tensor] = []
        for tensor in data:
            if isinstance(tensor, Ref):
                operands.append(self._reshaped(step, self._new[tensor], self._for_one_input(full_shape(tensor), place)))
            else:
                operands.append(self._constant_for_one_input(tensor.reshape(full_shape(tensor)), place)[None])

        is_dropped = place.size == self._batch
        new_dims = [dim + 1 if is_dropped and dim < place.axis else dim for dim in dims]
        if joins:
            self._add_call(replace(step, name="cat", target=torch.cat), (operands, new_dims[0]), {}, place)
            return
        if len(step.outputs[0].shape) < len(shapes[0]):  # the reduced axes are gone
            place = replace(place, axis=place.axis + sum(dim > place.axis for dim in dims))
        kwargs = {key: value for key, value in step.kwargs.items() if key not in ("input", "dim", "axis")}
        dim = new_dims if len(new_dims) > 1 else new_dims[0]
        self._add_call(step, (operands[0], dim, *step.args[2:]), kwargs, place)

    def _rewrite_move(self, step: Step) -> None:
        """The call is run on the number of the input that each value belongs to, and on its position in that input."""
        operand = step.inputs[0]
        run = self._run(operand)
        if step.name in movement.RESHAPES:
            if self._batch > 1:
                self._place_in(step.outputs[0].shape, run)
            self._bind(step.outputs[0], self._new[operand], run)
            return

        size = math.prod(operand.shape) // self._batch
        numbers = torch.arange(self._batch * size, dtype=torch.float64).reshape(self._batch, -1, run)
        numbered = numbers.transpose(0, 1).reshape(operand.shape)
        source = self._new[operand]
        if self._batch > 1:
            self._require_any_batch_size(step)
            source = self._reshaped(step, source, self._for_one_input(operand.shape, self._place(operand)))
        for old, moved in zip(step.outputs, _results_on(step, numbered)):
            sources, new_run = self._sources_in_one_input(moved, size)
            result = source
            for op in movement.recognize(sources, source.shape[1:]):
                result = self._add_glue(step, op, result)
            self._bind(old, result, new_run)

    def _sources_in_one_input(self, moved: Tensor, size: int) -> tuple[ops.Int64Array, int]:
        """For each of one input's results, where in that input it comes from. Also the run of the results."""
        shape = tuple(moved.shape)
        owners, positions = np.divmod(moved.numpy().astype(np.int64).ravel(), size)
        if not owners.size:
            raise Refusal("gives a tensor without values. Leave it out.")
        if self._batch == 1:
            return positions.reshape(shape[1:] if shape[:1] == (1,) else shape), owners.size
        run = int(np.argmax(owners != 0))
        if not run or owners.size % (run * self._batch):
            raise Refusal(MIXES_BATCH)
        by_input = positions.reshape(-1, self._batch, run)
        is_regular = (owners.reshape(by_input.shape) == np.arange(self._batch)[:, None]).all()
        if not is_regular or (by_input != by_input[:, :1]).any():
            raise Refusal(MIXES_BATCH)
        return by_input[:, 0].reshape(self._for_one_input(shape, self._place_in(shape, run))), run

    def _require_any_batch_size(self, step: Step) -> None:
        """`x[:, :16]`, `x.split(16, 1)` and `x.roll(2, 1)` keep a batch of two as it is, and not a large one."""
        operand = step.inputs[0]
        axis = self._place(operand).axis
        if step.name == "roll" and {None, axis, axis + len(operand.shape)} & set(leaves(step.argument(2, "dims"))):
            raise Refusal(MIXES_BATCH)
        if step.name not in ("__getitem__", "split"):
            return
        shape = list(operand.shape)
        shape[axis] *= _LARGE_BATCH
        try:
            first = _results_on(step, torch.empty(shape, device="meta"))[0]
        except (RuntimeError, IndexError) as error:
            raise Refusal(MIXES_BATCH) from error
        if first.numel() != math.prod(step.outputs[0].shape) * _LARGE_BATCH:
            raise Refusal(MIXES_BATCH)

    def _add_glue(self, like: Step, op: ops.Op, tensor: Ref) -> Ref:
        shape = op.infer(ops.Value(tensor.shape[1:])).shape
        if isinstance(op, ops.Transpose):
            return self._move(like, torch.permute, tensor, (0, *(axis + 1 for axis in op.order)), shape=shape)
        if isinstance(op, ops.Take):
            return self._move(like, torch.index_select, tensor, op.axis + 1, torch.tensor(op.indices), shape=shape)
        return self._reshaped(like, tensor, shape)


def _results_on(step: Step, operand: Tensor) -> list[Tensor]:
    """What a call that only moves values gives for another operand. Of any further one it uses just the shape."""

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, Ref):
            return leaf
        return operand if leaf is step.inputs[0] else operand.new_empty(leaf.shape)

    return tensors_in(step.target(*map_leaves(stand_in, step.args), **map_leaves(stand_in, step.kwargs)))
