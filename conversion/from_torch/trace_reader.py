"""From a trace of the float model to nodes, with everything that stands in the way reported together."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bittrue.conversion.float_graph.nodes import Affine, Glue, Input, Network, Node, Output, Refused, Weighted
from bittrue.conversion.from_torch import convolutions, elementwise, pooling, refusals
from bittrue.conversion.from_torch.node_builder import Builder, Refusal, is_layer, origin
from bittrue.graph import ops
from bittrue.graph.target import Target
from bittrue.layers.capture import movement
from bittrue.layers.capture.graph_module import Call, glue_call
from bittrue.layers.capture.recorder import trace
from bittrue.layers.capture.tracing import Ref, Step, Trace, leaves

_SPELLINGS: dict[Callable[[Builder], Node], str] = {
    convolutions.linear: "linear",
    convolutions.matmul: "matmul mm",
    convolutions.convolution: "conv1d conv2d",
    convolutions.transposed: "conv_transpose1d conv_transpose2d",
    convolutions.batch_norm: "batch_norm",
    pooling.max_pool: "max_pool1d max_pool2d max_pool1d_with_indices max_pool2d_with_indices",
    pooling.avg_pool: "avg_pool1d avg_pool2d",
    pooling.adaptive: "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d "
    "adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices",
    pooling.reduction: "mean sum amax max",
    elementwise.clip: "relu relu6 hardtanh clamp clip clamp_min clamp_max",
    elementwise.absolute: "abs absolute",
    elementwise.add: "add radd sub subtract rsub",
    elementwise.multiply: "mul rmul multiply div divide truediv true_divide rdiv rtruediv",
    elementwise.negate: "neg negative",
    elementwise.concatenate: "cat concat concatenate stack",
    elementwise.pad: "pad",
}
RULES = {name: rule for rule, names in _SPELLINGS.items() for name in names.split()}
# What the host may do to an output. Each takes one tensor, and numbers.
HOSTED = {
    *("softmax", "log_softmax", "sigmoid", "logsigmoid", "log_sigmoid", "tanh", "hardsigmoid", "hardswish", "silu"),
    *("gelu", "elu", "selu", "celu", "mish", "leaky_relu", "softplus", "softsign", "normalize", "exp", "log", "argmax"),
}
_AFTER_HOSTED = {"add", "sub", "rsub", "mul", "div", "neg", "clamp"}


@dataclass(frozen=True)
class ReadingRules:
    target: Target
    by_function: dict[str, Callable[[Builder], Node]]
    advice: refusals.Advice


@dataclass(frozen=True)
class _Hosted:
    """A tensor that the host computes from one of the chip's."""

    node: Node
    calls: tuple[Call, ...]
    steps: tuple[Step, ...]  # those that the chip could not take over


def _is_literal(value: Any) -> bool:
    plain = (bool, int, str, type(None))
    return all(type(leaf) in plain or (type(leaf) is float and math.isfinite(leaf)) for leaf in leaves(value))


def _host_call(step: Step, name: str) -> Call | None:
    kwargs = {key: value for key, value in step.kwargs.items() if key not in ("inplace", "_stacklevel")}
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    if not step.args or step.inputs != [step.args[0]] or not _is_literal((step.args[1:], kwargs)):
        return None
    name = "logsigmoid" if name == "log_sigmoid" else name
    return Call(f"{'F' if hasattr(functional, name) else 'torch'}.{name}", step.args[1:], kwargs)


class _Reader:
    def __init__(self, traced: Trace, rules: ReadingRules) -> None:
        self.batch, self.rules, self.wording = traced.inputs[0].shape[0], rules.by_function, rules.advice
        self.uses = Counter([*traced.outputs, *(x for step in traced.upstream(traced.outputs) for x in step.inputs)])
        inputs = []
        for index, shape in enumerate(ref.shape[1:] for ref in traced.inputs):
            name, one = "x" if len(traced.inputs) == 1 else f"x{index}", torch.ones(()).expand(shape)
            inputs.append(Input(name=name, origin=f"input {index}", inputs=[], shape=shape, gain=one, offset=0 * one))
        self.network = Network(inputs, [*inputs], rules.target)
        self.known: dict[Ref, Node] = dict(zip(traced.inputs, inputs))
        self.hosted: dict[Ref, _Hosted] = {}
        self.problems = {origin(x.step): f"{x.cause}, {refusals.ESCAPES}" for x in traced.escapes}
        self.weights_seen: set[int] = set()

    def blame(self, step: Step, text: str) -> None:
        self.problems.setdefault(origin(step), text)

    def advice(self, function: str) -> str:
        return self.wording.about(function)

    def stand_in(self, ref: Ref) -> Node:
        return Refused(name="", origin="", inputs=[], shape=ref.shape[1:])

    def on_host(self, build: Builder) -> bool:
        step, name = build.step, {"radd": "add", "rmul": "mul", "truediv": "div"}.get(build.function, build.function)
        before = self.hosted.get(step.inputs[0])
        if before is None and (name not in HOSTED or name in self.rules):
            return False
        before = before or _Hosted(self.known[step.inputs[0]], (), ())
        if name in HOSTED | _AFTER_HOSTED and (call := _host_call(step, name)):
            own = (step,) if name in HOSTED else ()
            self.hosted[step.outputs[0]] = _Hosted(before.node, (*before.calls, call), (*before.steps, *own))
            return True
        chains = movement.moves(step)
        for ref, chain in zip(step.outputs, chains or ()):
            calls, value = list(before.calls), ops.Value(step.inputs[0].shape[1:])
            for op in chain:
                calls.append(glue_call(op, value.shape))
                value = op.infer(value)
            self.hosted[ref] = _Hosted(before.node, tuple(calls), before.steps)
        return chains is not None

    def on_chip(self, build: Builder) -> Sequence[Node]:
        step, rule = build.step, self.rules.get(build.function)
        if any(ref.shape[:1] != (self.batch,) for ref in step.inputs):  # where the batch axis was lost is blamed
            only_moves = build.function in movement.RESHAPES or movement.is_copy(step)
            if rule is None and is_layer(step) and not only_moves:
                raise Refusal(self.advice(build.function))
            return []
        if (chains := movement.moves(step)) is not None:
            if "dropout" in step.name:
                build.note("dropout is left out")
            results = [self.known[step.inputs[0]]] * len(chains)
            for index, chain in enumerate(chains):
                for op in chain:
                    results[index] = build.glue(op, results[index])
            return results
        if rule is None:
            moves = build.function in {*movement.RESHAPES, "permute", "transpose", "t", "T", "getitem"}
            raise Refusal(refusals.MIXES_BATCH if moves else self.advice(build.function))
        result = rule(build)
        if step.outputs[0].shape != (self.batch, *result.shape):
            raise Refusal(refusals.MIXES_BATCH)
        if "conv" in build.function or build.function == "linear":
            if id(weight := step.argument(1, "weight")) in self.weights_seen:
                build.note("it is shared, and each call gets a copy of the weights at its own scale")
            self.weights_seen.add(id(weight))
        return [result]

    def require(self, ref: Ref) -> None:
        """See to it that a tensor has a node, blaming whatever kept it from the chip."""
        if ref in self.hosted:
            for step in self.hosted[ref].steps:
                self.blame(step, self.advice(step.name))
        elif ref not in self.known and ref.step is not None:
            self.blame(ref.step, "its indices are used, and a converted layer gives none. Use only the values.")
        if ref not in self.known:
            self.known[ref] = self.stand_in(ref)

    def is_first(self, ref: Ref) -> bool:
        """Whether encode can make this tensor: nothing else uses it, and no layer has a part in it."""
        node = self.known.get(ref)
        while node and type(node) in (Affine, Glue) and len(node.inputs) == 1:
            node = node.inputs[0]
        while self.uses[ref] == 1 and ref.step is not None:
            ref = ref.step.inputs[0]
        return isinstance(node, Input) and self.uses[ref] == 1

    def read(self, step: Step) -> None:
        build = Builder(self.network, step, self.known, self.is_first(step.inputs[0]))
        if step.inputs[0] not in self.hosted:
            self.require(step.inputs[0])
        if self.on_host(build):
            return
        for ref in step.inputs:
            self.require(ref)
        try:
            results = self.on_chip(build)
        except Refusal as refusal:
            self.blame(step, str(refusal))
            results = []
        self.known.update(zip(step.outputs, results or map(self.stand_in, step.outputs)))

    def output(self, index: int, ref: Ref | None) -> None:
        if ref is None:
            self.problems[f"output {index}"] = "does not depend on the input. Do not return it."
        elif hosted := self.hosted.get(ref):
            for step in hosted.steps:
                self.network.note(origin(step), "it is left to the host, and decode applies it")
            self.network.outputs.append(Output(hosted.node, hosted.calls))
        else:
            self.require(ref)
            self.network.outputs.append(Output(self.known[ref]))


def read(model: nn.Module, example: Sequence[Tensor], rules: ReadingRules) -> Network:
    """`example` is a batch of more than one input, so that the batch axis shows."""
    traced = trace(model, example)
    reader = _Reader(traced, rules)
    for step in traced.upstream(traced.outputs):
        reader.read(step)
    for index, ref in enumerate(traced.outputs):
        reader.output(index, ref)
    network = reader.network
    network.drop_unused()
    if not reader.problems and not any(isinstance(node, Weighted) for node in network.nodes):
        for hosted in reader.hosted.values():  # with nothing before them, they are the whole model
            for step in hosted.steps:
                reader.blame(step, reader.advice(step.name))
    if reader.problems:
        raise refusals.refuse(model, rules.advice, reader.problems)
    return network
