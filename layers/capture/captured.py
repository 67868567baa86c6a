"""Capture a module of chip layers: its graph, with a private copy of the module beside it as the reference.

The forward pass is traced on zeros, with stand-ins for the chip layers that only give results of the right shape, and
the trace is lowered to a graph. It is traced again at other batch sizes, to see that the graph stands for every batch.
"""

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
from bittrue.layers.capture.graph_module import GraphModule, as_module
from bittrue.layers.capture.recorder import Observations, observe
from bittrue.layers.capture.tracing import Compute, Escape, Step, Trace

_TRACED_BATCH = 2  # a batch of 1 would hide which axis is the batch's
_LARGE_BATCH = 1021
_LARGE_BATCH_VALUES = 2**22  # in all its tensors together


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

    @property
    def omits_state(self) -> bool:
        return isinstance(self.module, GraphModule) and self.module.starts_state_afresh() and not self.has_state

    def require_static(self) -> None:
        """Refuse a model whose code may take another path for other inputs."""
        if self.trace.escapes:
            raise UnsupportedError(self.refusal)

    def warn_if_unproven(self) -> None:
        self.require_static()
        if self.doubt:
            warn(f"{self.doubt}, so no bound proves the ONNX form exact for every input. It is labelled 'unproven'.")

    def simulate(self, batch: Batch, layers: bool = False, threads: int | None = None) -> Run:
        file_tail = self.tail if self.tail is not None and self.tail.file else None  # the module lacks such a tail
        kept_layers = self.layer_shapes if layers or file_tail else ()
        dtypes = {name: self.layer_dtype(name) for name in kept_layers}
        run = running.simulate(self.module, self.trace, batch, dtypes, self.has_graph, threads)
        return replace(run, outputs=file_tail.finish(batch, run.layers)) if file_tail else run


def with_module(model: Model) -> Captured:
    """A model that came as a graph gets chip layers, which are its simulate-mode reference."""
    if isinstance(model, Captured):
        return model
    module = as_module(model)
    inherited = {field.name: getattr(model, field.name) for field in fields(Model)}
    return Captured(**inherited, module=module, trace=trace_shapes(module, model.input_shapes))


def _lazy_zeros(batch: int, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
    """Zeros that take no memory until they are written to. A tensor that is too large to run has no values at all."""
    if math.prod(shape) > MAX_TENSOR_VALUES:
        return torch.empty(batch, *shape, dtype=dtype, device="meta")
    with torch.inference_mode(False):
        return torch.from_numpy(np.zeros((batch, *shape), np.float64 if dtype is torch.float64 else np.float32))


def _infer_result(
    operations: Callable[[ChipLayer], Mapping[str, ops.Op]], layer: ChipLayer, *operand_shapes: Shape
) -> tuple[Shape, torch.dtype]:
    """The shape and the type of what the layer returns in simulate mode."""
    values = [ops.Value(shape) for shape in operand_shapes]
    dtype = torch.float32
    for op in operations(layer).values():
        values = [op.infer(*values)]
        if isinstance(op, ops.Weighted) and op.needs_float64:
            dtype = torch.float64
    return values[0].shape, dtype


class _ShapeTracer:
    """Traces a model without computing its chip layers. Each gives zeros of the right shape and type instead."""

    def __init__(self, model: nn.Module, shapes: Sequence[Shape]) -> None:
        self.model = model
        self._shapes = shapes
        self._operations = functools.cache(lambda layer: layer.operations())
        self._infer_result = functools.cache(functools.partial(_infer_result, self._operations))

    def _stand_in(self, batch: int, name: str, layer: ChipLayer, _: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        rows = len(operands[0])
        try:
            shape, dtype = self._infer_result(layer, *(tuple(operand.shape[1:]) for operand in operands))
        except InputError as error:
            if rows == 1 and batch > 1:
                raise InputError(
                    "gets a whole batch as one input. Write x.view(x.size(0), -1), not x.view(1, -1)."
                ) from error
            raise
        return _lazy_zeros(rows, shape, dtype)

    def trace(self, batch: int, earlier: Observations | None = None) -> tuple[Trace, Observations]:
        inputs = [_lazy_zeros(batch, shape) for shape in self._shapes]
        return observe(self.model, inputs, functools.partial(self._stand_in, batch), earlier)

    def lower(self, trace: Trace) -> lowering.Lowered:
        return lowering.lower(trace, operations=self._operations)


def trace_shapes(model: nn.Module, shapes: Sequence[Shape]) -> Trace:
    """Trace without computing any chip layer."""
    trace, _ = _ShapeTracer(model, shapes).trace(_TRACED_BATCH)
    return trace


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
    tensor_shapes = [result.shape[1:] for step in first.steps for result in step.outputs]
    require_runnable(shapes, tensor_shapes if to_run else ())
    tracer = _ShapeTracer(module, shapes)
    trace, observations = tracer.trace(_TRACED_BATCH)  # again, since model code may read `ai8x.dev.simulate`
    lowered = tracer.lower(trace)
    if lowered.graph is not None:
        values_per_input = sum(map(math.prod, tensor_shapes))
        escape = _escape_at_other_batch_sizes(tracer, trace, lowered.graph, observations, values_per_input)
        if escape is not None:
            trace.escapes.append(escape)
            lowered = tracer.lower(trace)
    return _as_captured(module, trace, lowered)


def _refusal(trace: Trace, lowered: lowering.Lowered) -> str:
    """Why the model has no graph, with the remedy. Empty if it has one."""
    if trace.escapes:
        return (
            f"{trace.escapes[0]}, so the model may take another path for another batch, and no file can "
            "stand for it. Remove that, or use engine 'torch'."
        )
    if lowered.obstacle:
        return (
            f"{lowered.obstacle} is not an integer operation on each input alone, and no chip layer can "
            "be fed by it here. Replace it by an ai8x layer, or use mode 'full' or engine 'torch', which keep it."
        )
    return ""


def _doubt(
    lowered: lowering.Lowered, variable_shapes: Sequence[Step], unproven: Sequence[tail_proofs.UnprovenStep]
) -> str | None:
    """Why an ONNX file of the whole module may give other results than torch."""
    if lowered.obstacle:
        return f"{lowered.obstacle} is not an operation of the chip's"
    if variable_shapes:
        return f"{variable_shapes[0]} gives a shape that may depend on a tensor's values"
    return str(unproven[0]) if unproven else None


def _tail(module: nn.Module, trace: Trace, lowered: lowering.Lowered, unproven: set[Step]) -> Tail | None:
    if not any(lowered.hosted):
        return None
    inexact = {step for step in lowered.tail if not movement.is_exact(step)}
    steps_by_output = [trace.upstream([output]) for output in trace.outputs]
    return Tail(
        calls=[step.name for step in lowered.tail],
        hosted=lowered.hosted,
        inexact=[not inexact.isdisjoint(steps) for steps in steps_by_output],
        reads=[step.name for step in trace.upstream(trace.outputs, through_layers=False) if step.layer],
        finish=functools.partial(running.finish_on_host, module, trace),
        tied=[index for index, steps in enumerate(steps_by_output) if not unproven.isdisjoint(steps)],
    )


def _as_captured(module: nn.Module, trace: Trace, lowered: lowering.Lowered) -> Captured:
    unproven = tail_proofs.unproven_steps(trace, lowered.tail, lowered.graph)
    variable_shapes = [step for step in lowered.tail if not movement.has_fixed_shape(step)]
    setting = deploy.setting_of(module)
    return Captured(
        input_shapes=tuple(tensor.shape[1:] for tensor in trace.inputs),
        output_shapes=tuple(tensor.shape[1:] if tensor else () for tensor in trace.outputs),
        layer_shapes={step.name: step.outputs[0].shape[1:] for step in trace.layer_steps},
        target=setting.chip,
        round_avg=setting.round_avg,
        lowered=lowered.graph,
        refusal=_refusal(trace, lowered),
        tail=_tail(module, trace, lowered, {found.step for found in unproven}),
        doubt=_doubt(lowered, variable_shapes, unproven),
        module=module,
        trace=trace,
        obstacle=lowered.obstacle,
        has_fixed_shapes=not variable_shapes,
    )


def _other_batch_sizes(trace: Trace, observations: Observations, values_per_input: int) -> list[int]:
    sizes = [3]
    if not trace.squeezes_batch_axis:
        sizes.append(1)
    # The tracer follows the batch size only while it is an int. A large batch shows what NumPy, say, has made of it.
    large = min(_LARGE_BATCH, _LARGE_BATCH_VALUES // max(values_per_input, 1))
    if observations.sizes and large > 3:
        sizes.append(large)
    return sizes


def _escape_at_other_batch_sizes(
    tracer: _ShapeTracer, trace: Trace, graph: Graph, observations: Observations, values_per_input: int
) -> Escape | None:
    """What keeps the graph, which was traced at one batch size, from standing for every batch."""
    for batch in _other_batch_sizes(trace, observations, values_per_input):
        try:
            other, _ = tracer.trace(batch, observations if batch == 3 else None)
        except InputError:
            if batch <= 3:
                raise
            continue  # where the model fails, there is nothing to differ from
        if other.escapes:
            return other.escapes[0]
        if _outline(graph, batch) != _outline(tracer.lower(other).graph, batch):
            whole_model = Step("the code", target=None, args=(), kwargs={}, path="", module=tracer.model)
            return Escape(whole_model, f"does something else at batch size {batch} than at {_TRACED_BATCH}")
    return None


def _outline(graph: Graph | None, batch: int) -> object:
    """The graph's structure without the names of its glue, for comparing with that of another trace.

    What follows the layers is left out for a batch of 1, where code that mixes inputs looks harmless.
    """
    if graph is None:
        return None
    nodes = graph.nodes if batch > 1 else graph.needed_for(layer.name for layer in graph.layers)
    tensor_names = [*graph.inputs, *(node.name for node in nodes)]
    numbers = {name: number for number, name in enumerate(tensor_names)}
    steps = [([numbers[name] for name in node.inputs], node.value, node.layer or node.op) for node in nodes]
    outputs = graph.outputs if batch > 1 else ()
    return steps, outputs
