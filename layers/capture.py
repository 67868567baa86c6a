"""Capturing a module of chip layers: the one way in for the exporters and the engines."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bittrue.graph import ops
from bittrue.graph.devices import Device
from bittrue.graph.errors import InputError, UnsupportedError, listing, warn
from bittrue.graph.network import Graph
from bittrue.graph.ops import Shape
from bittrue.layers import checks, deploy, lowering, movement
from bittrue.layers.base import ChipLayer
from bittrue.layers.tracing import Compute, Trace, trace


@dataclass(frozen=True)
class Captured:
    module: nn.Module  # a private copy, in simulate mode
    device: Device
    input_shapes: tuple[Shape, ...]
    trace: Trace
    lowered: lowering.Lowered

    @property
    def has_graph(self) -> bool:
        return self.lowered.graph is not None

    @property
    def graph(self) -> Graph:
        if self.lowered.graph is None:
            self.require_static()
            raise UnsupportedError(
                f"{self.lowered.obstacle} is not an integer operation on each input alone, and no chip layer can "
                "be fed by it here. Replace it by an ai8x layer, or use mode 'full' or engine 'torch', which keep it."
            )
        return self.lowered.graph

    def require_static(self) -> None:
        if self.trace.escapes:
            raise UnsupportedError(
                f"{self.trace.escapes[0]} reads a tensor's values into Python, so the model may take another path "
                "for another input and no file can stand for it. Remove that, or use engine 'torch'."
            )

    def warn_if_unproven(self) -> None:
        if not self.has_graph:
            self.require_static()
            warn(
                f"{self.lowered.obstacle} is not an operation of the chip's, so no bound proves the ONNX form exact "
                "for every input. It is labelled 'unproven'."
            )

    @property
    def keeps_inputs_apart(self) -> bool:
        """Whether every output has an entry for each input of the batch, as far as shapes tell."""
        batch = self.trace.inputs[0].shape[:1]
        return all(ref is not None and ref.shape[:1] == batch for ref in self.trace.outputs) and self.has_graph

    @property
    def output_shapes(self) -> set[Shape]:
        """With the host's tail, and without."""
        shapes = {ref.shape[1:] for ref in self.trace.outputs if ref is not None}
        return shapes | ({self.graph.values[x.tensor].shape for x in self.graph.outputs} if self.has_graph else set())

    @property
    def layer_names(self) -> list[str]:
        return [step.name for step in self.trace.layer_steps]

    @property
    def has_tail(self) -> bool:
        return any(self.lowered.hosted)

    @property
    def float_outputs(self) -> list[bool]:
        """For each output, whether the host's floating point has a part in it, so that runtimes may differ."""
        inexact = {step for step in self.lowered.tail if not movement.is_exact(step)}
        return [not inexact.isdisjoint(self.trace.upstream([ref])) for ref in self.trace.outputs]

    @property
    def tail_names(self) -> str:
        return listing(dict.fromkeys(step.name for step in self.lowered.tail)) or "a constant"


def _zeros_like_result(
    batch: int, name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]
) -> Tensor:
    values = [ops.Value(tuple(x.shape[1:])) for x in operands]
    try:
        for op in layer.operations().values():
            values = [op.infer(*values)]
    except InputError as error:
        if len(operands[0]) == 1 < batch:
            raise InputError(
                "gets a whole batch as one input. Write x.view(x.size(0), -1), not x.view(1, -1)."
            ) from error
        raise
    return torch.zeros(len(operands[0]), *values[0].shape, dtype=torch.float32)


def trace_shapes(model: nn.Module, shapes: Sequence[Shape], batch: int = 2) -> Trace:
    """Trace without computing any chip layer. A batch of 1 would hide which axis is the batch's."""
    inputs = [torch.zeros(batch, *shape, dtype=torch.float32) for shape in shapes]
    return trace(model, inputs, functools.partial(_zeros_like_result, batch))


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


def capture(model: nn.Module, shapes: Sequence[Shape]) -> Captured:
    """`shapes` are those of one input each, without the batch axis. The model is left as it is."""
    module = deploy.private_copy(model)
    first = settle(module, shapes)
    operations = {step.layer: step.layer.operations() for step in first.steps if step.layer}
    device = deploy.setting_of(module).chip
    lower = functools.partial(lowering.lower, operations=operations, device=device)
    traced = trace_shapes(module, shapes)  # again, since model code may read `ai8x.dev.simulate`
    lowered = lower(traced)
    # At batch size 1, `squeeze` drops the batch axis; the engines and the exporters see to that.
    for batch in (3,) if any(step.name.startswith("squeeze") for step in traced.steps) else (3, 1):
        if lowered.graph and _outline(lowered.graph, batch) != _outline(
            lower(trace_shapes(module, shapes, batch)).graph, batch
        ):
            raise UnsupportedError(
                f"{type(module).__name__}.forward does something else at batch size {batch} than at 2. "
                "Make it treat each input of a batch alone."
            )
    return Captured(module, device, tuple(shapes), traced, lowered)


def _outline(graph: Graph | None, batch: int) -> object:
    """What follows the layers is left out for a batch of 1, where code that mixes inputs looks harmless."""
    if graph is None:
        return None
    nodes = graph.nodes if batch > 1 else graph.needed_for(node.name for node in graph.layers)
    numbers = {name: index for index, name in enumerate((*graph.inputs, *(node.name for node in nodes)))}
    steps = [([numbers[name] for name in node.inputs], node.value, node.layer or node.op) for node in nodes]
    return steps, graph.outputs if batch > 1 else ()
