"""Capturing a module of chip layers: its graph, and the module beside it as the reference."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files import InputError, UnsupportedError, warn
from bittrue.files.values import MAX_TENSOR_VALUES, Batch, Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model, Run, Tail, require_runnable
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture import checks, deploy, lowering, movement, running, tail_proofs
from bittrue.layers.capture.graph_module import as_module
from bittrue.layers.capture.recorder import Observations, observe
from bittrue.layers.capture.tracing import Compute, Escape, Step, Trace

_LARGE_BATCH = 1021


@dataclass(frozen=True, kw_only=True)
class Captured(Model):
    """A model with a torch module."""

    module: nn.Module  # a private copy, in simulate mode
    trace: Trace
    obstacle: Step | Escape | None = None  # what keeps it from having a graph
    has_fixed_shapes: bool = True  # whether no shape in the host's tail depends on a tensor's values

    @property
    def can_embed_graph(self) -> bool:
        """Whether a `full` export can hold the graph. An unproven decision in the tail does not prevent that."""
        return self.has_graph and self.has_fixed_shapes

    def require_static(self) -> None:
        if self.trace.escapes:
            raise UnsupportedError(self.refusal)

    def warn_if_unproven(self) -> None:
        self.require_static()
        if self.doubt:
            warn(f"{self.doubt}, so no bound proves the ONNX form exact for every input. It is labelled 'unproven'.")

    def simulate(self, batch: Batch, layers: bool = False, threads: int | None = None) -> Run:
        in_file = self.tail is not None and bool(self.tail.file)
        dtypes = {name: self.layer_dtype(name) for name in self.layer_shapes if layers or in_file}
        run = running.simulate(self.module, self.trace, batch, dtypes, self.has_graph, threads)
        return replace(run, outputs=self.tail.finish(batch, run.layers)) if self.tail and in_file else run


def with_module(model: Model) -> Captured:
    """A model that came as a graph gets chip layers, which are its simulate-mode reference."""
    if isinstance(model, Captured):
        return model
    module = as_module(model)
    inherited = {x.name: getattr(model, x.name) for x in fields(Model)}
    return Captured(**inherited, module=module, trace=trace_shapes(module, model.input_shapes))


def _blank(batch: int, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
    """Zeros that take no memory until they are written to. What is too large to run has no values at all."""
    if math.prod(shape) > MAX_TENSOR_VALUES:
        return torch.empty(batch, *shape, dtype=dtype, device="meta")
    with torch.inference_mode(False):
        return torch.from_numpy(np.zeros((batch, *shape), np.float64 if dtype is torch.float64 else np.float32))


def _infer(
    operations: Callable[[ChipLayer], Mapping[str, ops.Op]], layer: ChipLayer, *shapes: Shape
) -> tuple[Shape, torch.dtype]:
    values, dtype = [ops.Value(shape) for shape in shapes], torch.float32
    for op in operations(layer).values():
        values = [op.infer(*values)]
        dtype = torch.float64 if isinstance(op, ops.Weighted) and op.needs_float64 else dtype
    return values[0].shape, dtype


class _Shapes:
    """Stands in for the chip layers of a model, and gives zeros of the right shape and type."""

    def __init__(self, model: nn.Module, shapes: Sequence[Shape]) -> None:
        self.model, self._shapes = model, shapes
        self.operations = functools.cache(lambda layer: layer.operations())
        self._infer = functools.cache(functools.partial(_infer, self.operations))

    def _result(self, batch: int, name: str, layer: ChipLayer, _: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        try:
            shape, dtype = self._infer(layer, *(tuple(x.shape[1:]) for x in operands))
        except InputError as error:
            if len(operands[0]) == 1 < batch:
                raise InputError(
                    "gets a whole batch as one input. Write x.view(x.size(0), -1), not x.view(1, -1)."
                ) from error
            raise
        return _blank(len(operands[0]), shape, dtype)

    def observe(self, batch: int, earlier: Observations | None = None) -> tuple[Trace, Observations]:
        inputs = [_blank(batch, shape) for shape in self._shapes]
        return observe(self.model, inputs, functools.partial(self._result, batch), earlier)


def trace_shapes(model: nn.Module, shapes: Sequence[Shape]) -> Trace:
    """Trace without computing any chip layer. A batch of 1 would hide which axis is the batch's."""
    return _Shapes(model, shapes).observe(2)[0]


def settle(model: nn.Module, shapes: Sequence[Shape], strict: bool = False) -> Trace:
    """Put a model in simulate mode, in place, as the chip will have it."""
    deploy.setting_of(model)
    deploy.keep_setting(model)
    first = trace_shapes(model, shapes)
    checks.check_registered(first)
    if not first.layer_steps:
        raise InputError(f"{type(model).__name__}.forward calls none of its chip layers, so there is nothing to check.")
    checks.check_plain_layers(first, strict)
    checks.check_dropout(first)
    deploy.drop_inner_scales(first)
    with deploy.same_as_trained(model, first):
        deploy.to_simulate_mode(model, {step.layer for step in first.steps if step.layer})
    return first


def capture(model: nn.Module, shapes: Sequence[Shape], to_run: bool = True) -> Captured:
    """`shapes` are those of one input each, without the batch axis. The model is left as it is."""
    checks.check_types(model)
    module = deploy.private_copy(model)
    first = settle(module, shapes)
    tensors = [ref.shape[1:] for step in first.steps for ref in step.outputs]
    require_runnable(shapes, tensors if to_run else ())
    stand_in, size = _Shapes(module, shapes), sum(map(math.prod, tensors))
    lower = functools.partial(lowering.lower, operations=stand_in.operations)
    traced, seen = stand_in.observe(2)  # again, since model code may read `ai8x.dev.simulate`
    lowered = lower(traced)
    if lowered.graph is not None and (escape := _at_other_sizes(stand_in, traced, lowered.graph, seen, lower, size)):
        traced.escapes.append(escape)
        lowered = lower(traced)
    return _captured(module, traced, lowered)


def _doubt_about_tail(tail: Sequence[Step], unproven: Sequence[tail_proofs.UnprovenStep]) -> str | None:
    """Why an ONNX file of the tail may give other results than torch."""
    for step in tail:
        if not movement.has_fixed_shape(step):
            return f"{step} gives a shape that may depend on a tensor's values"
    return str(unproven[0]) if unproven else None


def _captured(module: nn.Module, trace: Trace, lowered: lowering.Lowered) -> Captured:
    unproven = tail_proofs.unproven_steps(trace, lowered.tail, lowered.graph)
    unproven_steps = {found.step for found in unproven}
    doubt = _doubt_about_tail(lowered.tail, unproven)
    refusal = ""
    if trace.escapes:
        refusal = (
            f"{trace.escapes[0]}, so the model may take another path for another batch, and no file can "
            "stand for it. Remove that, or use engine 'torch'."
        )
    if lowered.obstacle:
        doubt = f"{lowered.obstacle} is not an operation of the chip's"
        refusal = refusal or (
            f"{lowered.obstacle} is not an integer operation on each input alone, and no chip layer can "
            "be fed by it here. Replace it by an ai8x layer, or use mode 'full' or engine 'torch', which keep it."
        )
    inexact = {step for step in lowered.tail if not movement.is_exact(step)}
    tail = Tail(
        [step.name for step in lowered.tail],
        lowered.hosted,
        [not inexact.isdisjoint(trace.upstream([ref])) for ref in trace.outputs],
        [step.name for step in trace.upstream(trace.outputs, through_layers=False) if step.layer],
        functools.partial(running.finish_on_host, module, trace),
        tied=[index for index, ref in enumerate(trace.outputs) if not unproven_steps.isdisjoint(trace.upstream([ref]))],
    )
    return Captured(
        tuple(ref.shape[1:] for ref in trace.inputs),
        tuple(ref.shape[1:] if ref else () for ref in trace.outputs),
        {step.name: step.outputs[0].shape[1:] for step in trace.layer_steps},
        target=deploy.setting_of(module).chip,
        round_avg=deploy.setting_of(module).round_avg,
        lowered=lowered.graph,
        refusal=refusal,
        tail=tail if any(lowered.hosted) else None,
        module=module,
        trace=trace,
        obstacle=lowered.obstacle,
        doubt=doubt,
        has_fixed_shapes=all(map(movement.has_fixed_shape, lowered.tail)),
    )


def _at_other_sizes(
    stand_in: _Shapes,
    traced: Trace,
    graph: Graph,
    seen: Observations,
    lower: Callable[[Trace], lowering.Lowered],
    values: int,
) -> Escape | None:
    """What keeps a graph that was traced at batch size 2 from standing for every batch. An input has `values`."""
    # The batch size is followed while it is an int. A large batch shows what NumPy, say, has made of it.
    large = min(_LARGE_BATCH, 2**22 // max(values, 1)) if seen.sizes else 0
    for batch in (3, *([] if traced.squeezes_batch_axis else [1]), *([large] if large > 3 else [])):
        try:
            other = stand_in.observe(batch, seen if batch == 3 else None)[0]
        except InputError:
            if batch <= 3:
                raise
            continue  # where the model fails, there is nothing to differ from
        if other.escapes:
            return other.escapes[0]
        if _outline(graph, batch) != _outline(lower(other).graph, batch):
            whole = Step("the code", None, (), {}, "", stand_in.model)
            return Escape(whole, f"does something else at batch size {batch} than at 2")
    return None


def _outline(graph: Graph | None, batch: int) -> object:
    """What follows the layers is left out for a batch of 1, where code that mixes inputs looks harmless."""
    if graph is None:
        return None
    nodes = graph.nodes if batch > 1 else graph.needed_for(node.name for node in graph.layers)
    numbers = {name: index for index, name in enumerate((*graph.inputs, *(node.name for node in nodes)))}
    steps = [([numbers[name] for name in node.inputs], node.value, node.layer or node.op) for node in nodes]
    return steps, graph.outputs if batch > 1 else ()
