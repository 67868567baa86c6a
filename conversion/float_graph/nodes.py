"""The float model in the target's vocabulary, before any scale is chosen. Shapes leave out the batch axis."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import upstream
from bittrue.graph.target import Target
from bittrue.layers.arithmetic import kernels
from bittrue.layers.capture.graph_module import Call, glue_call

Kind = Literal["Linear", "Conv1d", "Conv2d", "ConvTranspose2d"]
KINDS: tuple[Kind, ...] = ("Linear", "Conv1d", "Conv2d")  # by the number of spatial axes


@dataclass(eq=False, kw_only=True)
class Node:
    name: str  # what its layer or variable will be called
    origin: str  # where it comes from, for messages
    inputs: list["Node"] = field(repr=False)
    shape: Shape

    def compute(self, *operands: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class Affine(Node):
    """Batch normalization, or arithmetic with constants. Both tensors have the node's shape."""

    gain: Tensor
    offset: Tensor
    normalizes: bool = False

    def compute(self, *operands: Tensor) -> Tensor:
        return operands[0] * self.gain + self.offset


@dataclass(eq=False, kw_only=True)
class Input(Affine):
    """An input, with any transposition and normalization that encoding takes over."""

    order: Shape = ()

    def compute(self, *operands: Tensor) -> Tensor:
        return super().compute(
            operands[0].permute(0, *(axis + 1 for axis in self.order)) if self.order else operands[0]
        )


@dataclass(eq=False, kw_only=True)
class Quantized(Node):
    """Where a QDQ file rounds to int8. Here it only clips."""

    scale: float
    zero_point: int
    limits: tuple[float, float]

    def compute(self, *operands: Tensor) -> Tensor:
        return operands[0].clamp(*self.limits)


@dataclass(eq=False, kw_only=True)
class Activation(Node):
    function: Literal["ReLU", "Abs"] | None = None
    ceiling: float | None = None  # no magnitude is larger, which saturation has to see to

    def activate(self, x: Tensor) -> Tensor:
        x = x.relu() if self.function == "ReLU" else x.abs() if self.function == "Abs" else x
        return x if self.ceiling is None else x.clamp(-self.ceiling, self.ceiling)

    def compute(self, *operands: Tensor) -> Tensor:
        return self.activate(*operands)


@dataclass(eq=False, kw_only=True)
class Weighted(Activation):
    kind: Kind
    weight: Tensor  # (outputs, inputs, *kernel), for a transposed convolution too
    bias: Tensor | None = None
    padding: int = 0
    dilation: int = 1
    depthwise: bool = False
    # A "copy" passes integers on as they are; a "gain" has one factor for each channel.
    role: Literal["trained", "copy", "gain"] = "trained"
    steps: Tensor | None = None  # the scale of each output channel, if a QDQ file gives it

    @property
    def channel_axis(self) -> int:
        return -1 if self.kind == "Linear" else 0

    @property
    def is_plain(self) -> bool:
        return self.function is None and self.ceiling is None

    def by_row(self, values: Tensor) -> Tensor:
        """A value for each output channel, shaped to meet the weight."""
        return values.reshape(-1, *[1] * (self.weight.ndim - 1))

    def by_column(self, values: Tensor) -> Tensor:
        return self.by_row(values) if self.depthwise else self.by_row(values).transpose(0, 1)

    def sums(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.kind == "Linear":
            return functional.linear(x, weight, bias)
        if self.kind == "ConvTranspose2d":
            return functional.conv_transpose2d(x, weight.transpose(0, 1), bias, 2, self.padding, 1)
        convolve = functional.conv1d if self.kind == "Conv1d" else functional.conv2d
        return convolve(x, weight, bias, 1, self.padding, self.dilation, len(weight) if self.depthwise else 1)

    def compute(self, *operands: Tensor) -> Tensor:
        return self.activate(self.sums(operands[0], self.weight, self.bias))


@dataclass(eq=False, kw_only=True)
class Pool(Node):
    op: ops.Pool

    def compute(self, *operands: Tensor) -> Tensor:
        return (kernels.max_pool if self.op.kind == "max" else kernels.mean_pool)(self.op, *operands)


@dataclass(eq=False, kw_only=True)
class Sum(Node):
    subtracts: bool = False

    def compute(self, *operands: Tensor) -> Tensor:
        return functools.reduce(torch.sub if self.subtracts else torch.add, operands)


@dataclass(eq=False, kw_only=True)
class Glue(Node):
    """Moves values, and computes none."""

    op: ops.Op

    @property
    def call(self) -> Call:
        return glue_call(self.op, self.inputs[0].shape)

    def compute(self, *operands: Tensor) -> Tensor:
        return self.call(*operands)


@dataclass(eq=False, kw_only=True)
class Refused(Node):
    """Stands for what could not be read, so that reading goes on and finds the rest."""


@dataclass(eq=False)
class Output:
    node: Node
    host: tuple[Call, ...] = ()  # what the host does to it


@dataclass
class Network:
    inputs: list[Input]
    nodes: list[Node]  # each after those that it reads, the inputs first
    target: Target
    outputs: list[Output] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)

    def note(self, origin: str, text: str) -> None:
        if (line := f"{origin}: {text}") not in self.rewrites:
            self.rewrites.append(line)

    def readers(self, node: Node) -> list[Node | Output]:
        """One entry for each use."""
        inner = [reader for reader in self.nodes for source in reader.inputs if source is node]
        return [*inner, *(output for output in self.outputs if output.node is node)]

    def only_reader(self, node: Node) -> Node | Output | None:
        readers = self.readers(node)
        return readers[0] if len(readers) == 1 else None

    def redirect(self, old: Node, new: Node) -> None:
        for reader in self.readers(old):
            if isinstance(reader, Output):
                reader.node = new
            elif reader is not new:
                reader.inputs = [new if source is old else source for source in reader.inputs]

    def bypass(self, node: Node) -> None:
        self.redirect(node, node.inputs[0])
        self.nodes.remove(node)

    def append_to(self, node: Node, new: Node) -> None:
        """Put `new`, which reads `node`, between that and its readers."""
        self.redirect(node, new)
        self.nodes.insert(self.nodes.index(node) + 1, new)

    def drop_unused(self) -> None:
        wanted = [*self.inputs, *(output.node for output in self.outputs)]
        self.nodes = upstream(self.nodes, wanted, lambda node: node, lambda node: node.inputs)

    def walk(self, batch: Sequence[Tensor]) -> Iterator[tuple[Node, list[Tensor], Tensor]]:
        """Each node with its operands and its result, which are kept no longer than they are needed."""
        last_use = {source: node for node in self.nodes for source in node.inputs}
        given, known = dict(zip(self.inputs, batch)), dict[Node, Tensor]()
        for node in self.nodes:
            operands = [given[node]] if isinstance(node, Input) else [known[source] for source in node.inputs]
            known[node] = node.compute(*operands)
            yield node, operands, known[node]
            known = {source: y for source, y in known.items() if last_use.get(source, node) is not node}

    def run(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, before the host's part."""
        wanted = {output.node for output in self.outputs}
        results = {node: y for node, _, y in self.walk(batch) if node in wanted}
        return [results[output.node] for output in self.outputs]


def rows(values: Tensor, axis: int) -> Tensor:
    """The values of each channel, in a row of their own."""
    return values.movedim(axis, 0).reshape(values.shape[axis], -1) if values.ndim else values.reshape(1, 1)


def per_channel(values: Tensor, axis: int) -> Tensor | None:
    """One value for each channel, or None if they differ within one."""
    each = rows(values, axis)
    return each[:, 0] if bool((each == each[:, :1]).all()) else None


def is_nonnegative(node: Node) -> bool:
    """Whether that is so for every input."""
    pending, seen = [node], set()
    while pending:
        if (node := pending.pop()) in seen or (isinstance(node, Activation) and node.function):
            continue
        seen.add(node)
        copies = isinstance(node, Weighted) and node.role == "copy"
        if not (copies or isinstance(node, Pool | Glue) or (isinstance(node, Sum) and not node.subtracts)):
            return False
        pending += node.inputs
    return True


def diagonal(
    source: Node, name: str, origin: str, gain: Tensor | None = None, padding: int = 0, kind: Kind | None = None
) -> Weighted:
    """A layer that treats each channel alone: the chip has activations and padding only in a layer with weights."""
    axes = 0 if kind == "Linear" else len(source.shape) - 1
    weight = torch.diag(torch.ones(source.shape[0]) if gain is None else gain)
    border = min(padding, 1)  # the generator takes only padding that is less than the kernel
    return Weighted(
        name=name,
        origin=origin,
        inputs=[source],
        shape=(source.shape[0], *(size + 2 * padding for size in source.shape[1:])),
        kind=KINDS[axes],
        weight=functional.pad(weight.reshape(*weight.shape, *[1] * axes), [border] * 2 * axes),
        padding=padding + border,
        role="copy" if gain is None else "gain",
    )
