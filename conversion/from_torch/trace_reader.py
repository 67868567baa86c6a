"""From a trace of the float model to its float graph.

Each traced call that the outputs depend on becomes part of a host's tail, or glue, or whatever the target's rule for
it adds. A call that is none of these is recorded as a problem, and reading goes on, so that one error lists them all.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bittrue.conversion.float_graph.graph import FloatGraph, FloatOutput
from bittrue.conversion.float_graph.nodes import Affine, Glue, Input, Node, Refused, Weighted
from bittrue.conversion.from_torch import joined_tails, refusals
from bittrue.conversion.from_torch.batch_axis import MIXES_BATCH, BatchFirstTrace, with_batch_first
from bittrue.conversion.from_torch.decomposing import Decomposing, Decomposition
from bittrue.conversion.from_torch.host_tail import TAIL_FUNCTIONS, Tail
from bittrue.conversion.from_torch.node_builder import (
    NodeBuilder,
    Refusal,
    Rule,
    function_name,
    is_whole_layer,
    origin_of,
)
from bittrue.files import InputError
from bittrue.graph.target import Target
from bittrue.layers.capture import movement
from bittrue.layers.capture.recorder import trace
from bittrue.layers.capture.tracing import Ref, Step, Trace

_MOVING_FUNCTIONS = {*movement.RESHAPES, "permute", "transpose", "t", "T", "getitem"}


@dataclass(frozen=True)
class ReadingRules:
    """How a model is read for one target."""

    target: Target
    by_function: Mapping[str, Rule]
    advice: refusals.Advice  # for functions without a rule
    better_on_host: Collection[str] = ()  # functions whose rule serves only if they cannot be left to the host
    decompositions: Mapping[str, Decomposition] = field(default_factory=dict)  # of the calls that are traced in parts


def read(model: nn.Module, example: Sequence[Tensor], rules: ReadingRules) -> FloatGraph:
    """`example` is a batch of more than one input, so that the batch axis shows, unless the model takes just one."""
    decomposing = Decomposing(rules.decompositions)
    try:
        traced = trace(model, example, decomposing)
    except InputError as error:  # a refused call may fail too, as on indices in float32
        if decomposing.refusals:
            problems = {f"'{name}'": text for name, text in decomposing.refusals.items()}
            raise refusals.refuse(model, rules.advice, problems) from error
        raise
    traced.escapes = [escape for escape in traced.escapes if escape.step.name not in decomposing.refusals]
    batch_first = with_batch_first(traced)
    for step in batch_first.trace.steps:
        if step.name in decomposing.refusals:
            batch_first.refused[step] = decomposing.refusals[step.name]
    reader = _TraceReader(batch_first, rules)
    reader.read_all()
    if reader.problems:
        # A layer that is refused whole may first have moved the batch axis, which is not the cause.
        whole_layers = refusals.by_class(model, rules.advice)
        reader.problems |= {origin: text for origin, text in whole_layers.items() if origin in reader.problems}
        raise refusals.refuse(model, rules.advice, reader.problems)
    return reader.graph


def _input_nodes(traced: Trace) -> list[Input]:
    nodes = []
    for index, tensor in enumerate(traced.inputs):
        name = "x" if len(traced.inputs) == 1 else f"x{index}"
        shape = tensor.shape[1:]
        ones = torch.ones(()).expand(shape)
        nodes.append(Input(name=name, origin=f"input {index}", inputs=[], shape=shape, gain=ones, offset=0 * ones))
    return nodes


def _placeholder(tensor: Ref) -> Node:
    return Refused(name="", origin="", inputs=[], shape=tensor.shape[1:])


class _TraceReader:
    def __init__(self, batch_first: BatchFirstTrace, rules: ReadingRules) -> None:
        traced = batch_first.trace
        self._refused = batch_first.refused
        self._traced = traced
        self._rules = rules
        self._steps = traced.upstream(traced.outputs)
        self._batch_size = traced.inputs[0].shape[0]
        self._use_counts = Counter([*traced.outputs, *(tensor for step in self._steps for tensor in step.inputs)])

        inputs = _input_nodes(traced)
        self.graph = FloatGraph(inputs, nodes=[*inputs], target=rules.target)
        self._nodes: dict[Ref, Node] = dict(zip(traced.inputs, inputs))
        self._tails: dict[Ref, Tail] = {}
        self._ids_of_used_weights: set[int] = set()
        self.problems: dict[str, str] = {}  # the cause and the remedy, by origin
        for escape in traced.escapes:
            cause = f"{escape.cause}, and a converted model takes one path for every input. Remove that."
            self.problems[origin_of(escape.step)] = cause
        for index, axis in batch_first.misplaced_outputs.items():
            self.problems[f"output {index}"] = (
                f"has the inputs of a batch along its axis {axis}, or merged with another axis. Return it with the "
                "batch alone on its first axis, as h_n.transpose(0, 1) has it, or do not return it."
            )

    def read_all(self) -> None:
        for step in self._steps:
            self._read_step(step)
        for index, tensor in enumerate(self._traced.outputs):
            self._read_output(index, tensor)
        self.graph.drop_unused()
        has_layers = any(isinstance(node, Weighted) for node in self.graph.nodes)
        if not self.problems and not has_layers:  # the tails would be the whole model
            for tail in self._tails.values():
                self._refuse_tail(tail)

    def _report(self, step: Step, text: str) -> None:
        self.problems.setdefault(origin_of(step), text)

    def _refuse_tail(self, tail: Tail) -> None:
        for step in tail.unsupported_steps:
            self._report(step, self._rules.advice.about(step.name))

    def _require_node(self, tensor: Ref) -> None:
        """The target needs this tensor. If it has no node, report why, and give it a placeholder."""
        if tensor in self._tails:
            self._refuse_tail(self._tails[tensor])
        elif tensor not in self._nodes and tensor.step is not None:  # a rule gives only a call's first result
            self._report(tensor.step, "its indices are used, and a converted layer gives none. Use only the values.")
        if tensor not in self._nodes:
            self._nodes[tensor] = _placeholder(tensor)

    def _encode_can_make(self, tensor: Ref) -> bool:
        """Whether the tensor comes from one input without any layer, and nothing else uses it or what it comes from."""
        node = self._nodes.get(tensor)
        while node and type(node) in (Affine, Glue) and len(node.inputs) == 1:
            node = node.inputs[0]
        while self._use_counts[tensor] == 1 and tensor.step is not None:
            tensor = tensor.step.inputs[0]
        return isinstance(node, Input) and self._use_counts[tensor] == 1

    def _read_step(self, step: Step) -> None:
        operand = step.inputs[0]
        builder = NodeBuilder(self.graph, step, self._nodes, self._encode_can_make(operand), self._steps)
        if operand not in self._tails:
            self._require_node(operand)
        if step not in self._refused and self._leave_to_host(step, builder.function):
            return
        for tensor in step.inputs:
            self._require_node(tensor)
        try:
            results = self._add_nodes(builder)
        except Refusal as refusal:
            self._report(step, str(refusal))
            results = []
        self._nodes.update(zip(step.outputs, results or map(_placeholder, step.outputs)))

    def _starts_tail(self, step: Step, function: str) -> bool:
        if function not in self._rules.by_function:
            return function in TAIL_FUNCTIONS
        if function not in self._rules.better_on_host:
            return False
        follows_layer = any(isinstance(node, Weighted) for node in self.graph.nodes)
        return follows_layer and self._host_can_finish(step, Tail(self._nodes[step.inputs[0]]))

    def _host_can_finish(self, step: Step, tail: Tail) -> bool:
        """Whether the host can take over this step, and all that depends on it."""
        if tail.extended(step, function_name(step)) is None:
            return False
        readers = [later for later in self._steps if any(tensor.step is step for tensor in later.inputs)]
        return all(self._host_can_finish(reader, tail) for reader in readers)

    def _leave_to_host(self, step: Step, function: str) -> bool:
        """Make the step start or continue a tail, if it can. Should a layer need its result later, that is refused."""
        if function in joined_tails.JOINING_FUNCTIONS:
            return self._join_on_host(step)
        operand = step.inputs[0]
        if operand in self._tails:
            tail = self._tails[operand]
        elif self._starts_tail(step, function):
            tail = Tail(self._nodes[operand])
        else:
            return False
        extended = tail.extended(step, function)
        if extended is None:
            return False
        self._tails.update(zip(step.outputs, extended))
        return True

    def _join_on_host(self, step: Step) -> bool:
        """Make a tail of a step that joins tails with each other or with layers' results, if the host can do that."""
        are_all_read = all(tensor in self._tails or tensor in self._nodes for tensor in step.inputs)
        if not are_all_read or not any(tensor in self._tails for tensor in step.inputs):
            return False
        if any(tensor.shape[:1] != (self._batch_size,) for tensor in step.inputs):
            return False
        operands = [self._tails.get(tensor) or Tail(self._nodes[tensor]) for tensor in step.inputs]
        tail = joined_tails.joined(NodeBuilder(self.graph, step, self._nodes), operands)
        if tail is not None:
            self._tails[step.outputs[0]] = tail
        return tail is not None

    def _add_nodes(self, builder: NodeBuilder) -> list[Node]:
        """The nodes for the call's results. There are none if the problem lies with an earlier call."""
        step = builder.step
        function = builder.function
        rule = self._rules.by_function.get(function)
        if step in self._refused:
            raise Refusal(self._refused[step])

        has_lost_batch_axis = any(tensor.shape[:1] != (self._batch_size,) for tensor in step.inputs)
        if has_lost_batch_axis:  # the call that lost it has been reported
            only_moves = function in movement.RESHAPES or movement.is_copy(step)
            if rule is None and is_whole_layer(step) and not only_moves:
                raise Refusal(self._rules.advice.about(function))
            return []

        glue_for_each_result = movement.moves(step)
        if glue_for_each_result is not None:
            if "dropout" in step.name:
                builder.note("dropout is left out")
            results = []
            for glue in glue_for_each_result:
                node = self._nodes[step.inputs[0]]
                for op in glue:
                    node = builder.glue(op, node)
                results.append(node)
            return results

        if rule is None:
            raise Refusal(MIXES_BATCH if function in _MOVING_FUNCTIONS else self._rules.advice.about(function))
        result = rule(builder)
        results = result if isinstance(result, list) else [result]
        if step.outputs[0].shape != (self._batch_size, *results[0].shape):
            raise Refusal(MIXES_BATCH)
        if "conv" in function or function == "linear":
            self._note_shared_weight(builder)
            if isinstance(builder.argument(1, "weight"), Tensor) and builder.weight_scales is not None:
                self.graph.given_weight_scales[builder.origin] = builder.weight_scales
        return results

    def _note_shared_weight(self, builder: NodeBuilder) -> None:
        weight_id = id(builder.argument(1, "weight"))
        if weight_id in self._ids_of_used_weights:
            builder.note("it is shared, and each call becomes a layer with scales of its own")
        self._ids_of_used_weights.add(weight_id)

    def _read_output(self, index: int, tensor: Ref | None) -> None:
        if tensor is None:
            self.problems[f"output {index}"] = "does not depend on the input. Do not return it."
        elif tensor in self._tails:
            tail = self._tails[tensor]
            for step in tail.unsupported_steps:
                self.graph.note(origin_of(step), "it is left to the host, and decode applies it")
            self.graph.outputs.append(FloatOutput(tail.node, host=tail.calls))
        else:
            self._require_node(tensor)
            self.graph.outputs.append(FloatOutput(self._nodes[tensor]))
