"""A model, wherever it came from, and what running one gives."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bittrue.files import InputError, UnsupportedError, listing
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Arrays, Batch, Shape, Types
from bittrue.graph import interpreter
from bittrue.graph.graph import Graph, Target
from bittrue.graph.ops import Pool

MAX_NETWORK_VALUES = 2**29  # of all the tensors for one input


@dataclass(frozen=True)
class Run:
    """What a network computes for a batch."""

    outputs: Arrays  # final scale included
    layers: dict[str, Array] = field(default_factory=dict)  # the chip's integers


def join(runs: list[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    outputs = [np.concatenate(parts) for parts in zip(*(run.outputs for run in runs))]
    return Run(outputs, {name: np.concatenate([run.layers[name] for run in runs]) for name in runs[0].layers})


class Runner:
    """An engine or a file: something that should compute what a model does."""

    name: str
    stops_before_tail = False
    notes: tuple[str, ...] = ()
    hazards: tuple[str, ...] = ()  # notes that matter only if it differs

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        """`inputs` have the right shapes and at least one row. Their values may still have to be checked."""
        raise NotImplementedError


@dataclass(frozen=True)
class Tail:
    """What the host computes after the graph."""

    calls: Sequence[str]
    hosted: Sequence[bool]  # for each of the model's outputs, whether the host computes it
    inexact: Sequence[bool]  # and whether floating point has a part in that, so that runtimes may differ
    reads: Sequence[str]  # the layers that the outputs are made from
    finish: Callable[[Batch, Mapping[str, Array]], Arrays]  # the outputs, from the inputs and those layers
    file: bytes = b""  # the ONNX file that holds it, where no module does
    checksum: str = ""  # of its nodes there
    tied: Sequence[int] = ()  # the outputs that depend on how a sort orders equal values, which runtimes do differently

    def __str__(self) -> str:
        return listing(dict.fromkeys(self.calls)) or "a constant"


@dataclass(frozen=True)
class Interface:
    """What a file must have in common with a model or a golden set, to be run in its place."""

    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    layer_shapes: Mapping[str, Shape]
    input_types: Types = None  # on a standard target. On any other, inputs are the chip's bytes, in any type


@dataclass(frozen=True, kw_only=True)
class Model(Interface):
    """A graph, and what lies around it. Code that is no integer operation, or an inexact file, leaves it without."""

    target: Target
    lowered: Graph | None = field(repr=False)
    refusal: str = ""  # why there is no graph, with the remedy
    tail: Tail | None = field(default=None, repr=False)
    round_avg: bool = False
    is_converted: bool = False  # whether its inputs are what a conversion's `encode` gives
    doubt: str | None = None  # why an export of the whole module, tail included, cannot be called exact
    file: Runner | None = field(default=None, repr=False)  # that it was read from
    # For a sequence of inputs: the same network with its state as a last input, and the next state as a last output.
    carried: "Model | None" = field(default=None, repr=False)

    @classmethod
    def of(cls, graph: Graph, **more: Any) -> Self:
        derived: dict[str, Any] = {
            "input_shapes": tuple(x.shape for x in graph.inputs.values()),
            "output_shapes": tuple(graph.values[x.tensor].shape for x in graph.outputs),
            "layer_shapes": {node.name: node.value.shape for node in graph.layers},
            "round_avg": any(isinstance(node.op, Pool) and node.op.rounding for node in graph.nodes),
        }
        if graph.target.is_standard:
            derived["input_types"] = tuple(str(x.dtype) for x in graph.inputs.values())
        return cls(target=graph.target, lowered=graph, **(derived | more))

    @property
    def has_graph(self) -> bool:
        return self.lowered is not None

    @property
    def graph(self) -> Graph:
        if self.lowered is None:
            raise UnsupportedError(self.refusal)
        return self.lowered

    @property
    def hosted(self) -> Sequence[bool]:
        return self.tail.hosted if self.tail else [False] * len(self.output_shapes)

    def simulate(self, batch: Batch, layers: bool = False, threads: int | None = None) -> Run:
        """The reference of every comparison: here the interpreter, and for a model with a module that."""
        tensors = interpreter.run(self.graph, batch)
        found = {name: tensors[name].astype(self.layer_dtype(name)) for name in self.layer_shapes if layers}
        return Run([tensors[x.tensor].astype(self.layer_dtype(x.tensor)) for x in self.graph.outputs], found)

    def warn_if_unproven(self) -> None:
        pass

    def layer_dtype(self, name: str) -> type[np.generic]:
        if self.lowered is None:
            return np.float64  # glue of unknown meaning may feed it anything
        value = self.lowered.values[name]
        return np.dtype(value.dtype).type if value.dtype else np.int8 if value.is_byte else np.int32

    def rows_within(self, values: int, every_layer: bool = False) -> int:
        """How many inputs keep the largest layer, or all the layers together, within so many values."""
        sizes = [*map(math.prod, self.layer_shapes.values()), sum(map(math.prod, self.input_shapes))]
        return max(1, values // (sum(sizes) if every_layer else max(sizes)))


def require_runnable(inputs: Sequence[Shape], tensors: Iterable[Shape]) -> None:
    sizes = [1, *map(math.prod, tensors)]
    if max(sizes) > MAX_TENSOR_VALUES or sum(sizes) > MAX_NETWORK_VALUES:
        raise InputError(
            f"for an input of shape {listing(inputs)}, the network's tensors hold {sum(sizes):,} values, and the "
            f"largest {max(sizes):,}. The limits for running it are {MAX_NETWORK_VALUES:,} and "
            f"{MAX_TENSOR_VALUES:,}. Use a smaller input."
        )
