"""A model, wherever it came from, and what running one gives."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bittrue.files import InputError, UnsupportedError, listing
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Arrays, Batch, Shape, Types
from bittrue.graph import interpreter
from bittrue.graph.conversion_record import ConversionRecord
from bittrue.graph.encoding import Encoding, OutputDecoding
from bittrue.graph.graph import Graph
from bittrue.graph.ops import FLOAT32_EXACT, Pool
from bittrue.graph.target import Target

MAX_NETWORK_VALUES = 2**29  # of all the tensors for one input


@dataclass(frozen=True)
class Run:
    """What a network computes for a batch."""

    outputs: Arrays  # final scale included
    layers: dict[str, Array] = field(default_factory=dict)  # each layer's integers, by its name


def join(runs: list[Run]) -> Run:
    """One run for the batches of several."""
    if len(runs) == 1:
        return runs[0]
    outputs = [np.concatenate(parts) for parts in zip(*(run.outputs for run in runs))]
    shown = [name for name in runs[0].layers if all(name in run.layers for run in runs)]
    layers = {name: np.concatenate([run.layers[name] for run in runs]) for name in shown}
    return Run(outputs, layers)


class Runner:
    """An engine or a file: something that should compute what a model does."""

    name: str
    stops_before_tail = False  # whether its outputs are those ahead of the host's tail
    left_out = ""  # the host's calls that a file says it stops before
    notes: tuple[str, ...] = ()  # shown with every comparison of it
    hazards: tuple[str, ...] = ()  # notes that are shown only if it differs
    has_state = False  # whether it is a file that keeps state, or takes and returns it

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        """`inputs` have the right shapes and at least one row. Their values may still have to be checked."""
        raise NotImplementedError

    def restarted(self, sequence: bool) -> "Runner":
        """One that begins from the initial state. A file carries its state from input to input only with `sequence`."""
        return self

    def run_in_order(self, inputs: Sequence[Array], state: Arrays, layers: bool) -> tuple[Run, Arrays] | None:
        """A shortcut that an engine may have for `stream.run_step_by_step`."""
        return None


@dataclass(frozen=True)
class Tail:
    """What the host computes after the graph, such as a softmax or an argmax in the model's own code."""

    calls: Sequence[str]  # the names of the functions
    hosted: Sequence[bool]  # for each of the model's outputs, whether the host computes it
    inexact: Sequence[bool]  # for each output, whether floating point has a part in it, so that runtimes may differ
    reads: Sequence[str]  # the layers that the outputs are made from
    finish: Callable[[Batch, Mapping[str, Array]], Arrays]  # gives the outputs, from the inputs and those layers
    file: bytes = b""  # the ONNX file that holds the tail, for a model that was read from one
    checksum: str = ""  # of the tail's nodes in that file
    tied: Sequence[int] = ()  # the outputs that depend on how a sort orders equal values, which runtimes do differently

    def __str__(self) -> str:
        return listing(dict.fromkeys(self.calls)) or "a constant"


@dataclass(frozen=True)
class Interface:
    """What a file must have in common with a model or a golden set, to be run in its place."""

    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    layer_shapes: Mapping[str, Shape]
    input_types: Types = None  # None for a model with simulate mode, which takes bytes in any type


@dataclass(frozen=True, kw_only=True)
class Model(Interface):
    """A graph, and what lies around it: its target, the host's tail, and the file that it was read from.

    Not every model has a graph. Code that is no integer operation has none, and neither has an inexact file.
    """

    target: Target
    lowered: Graph | None = field(repr=False)  # the graph, if there is one
    refusal: str = ""  # why there is no graph, with the remedy
    tail: Tail | None = field(default=None, repr=False)
    round_avg: bool = False  # the option avg_pool_rounding of simulate mode
    conversion: ConversionRecord | None = None  # set if its inputs are what a conversion's encode gives
    doubt: str | None = None  # why an export of the whole module, tail included, cannot be called exact
    file: Runner | None = field(default=None, repr=False)  # the file that it was read from, on that file's runtime
    # Whether its state is carried from each input to the next. None for a model with state whose user has not said.
    sequence: bool | None = False

    @classmethod
    def of(cls, graph: Graph, target: Target, **more: Any) -> Self:
        """With the interface that the graph has. `more` gives further fields, or replaces those."""
        derived: dict[str, Any] = {
            "input_shapes": tuple(value.shape for value in graph.inputs.values()),
            "output_shapes": tuple(graph.values[output.tensor].shape for output in graph.outputs),
            "layer_shapes": {layer.name: layer.value.shape for layer in graph.layers},
        }
        if target.has_simulate_mode:
            derived["round_avg"] = any(isinstance(node.op, Pool) and node.op.rounding for node in graph.nodes)
        else:
            derived["input_types"] = tuple(value.dtype for value in graph.inputs.values())
        return cls(target=target, lowered=graph, **(derived | more))

    @property
    def has_state(self) -> bool:
        if self.lowered is None:
            return self.file is not None and self.file.has_state
        return bool(self.lowered.states)

    @property
    def omits_state(self) -> bool:
        """Whether it came as a torch module that computes only the first inference of a model with state."""
        return False

    @property
    def is_sequence(self) -> bool:
        """Whether exports have ports for the state, and checks carry it along. Only `sequence=False` prevents that."""
        return self.has_state and self.sequence is not False

    def with_sequence(self, sequence: bool) -> Self:
        sequence = sequence and self.has_state
        return self if self.sequence is sequence else replace(self, sequence=sequence)

    @property
    def has_graph(self) -> bool:
        return self.lowered is not None

    @property
    def graph(self) -> Graph:
        if self.lowered is None:
            raise UnsupportedError(self.refusal)
        return self.lowered

    @property
    def encoding(self) -> Encoding | None:
        """How real data becomes its inputs, and its outputs real again.

        A converted model has the one that was stored with it, and any other standard int8 model that of its ports'
        scales. It is None for a chip model that was not converted, and where only edited code tells it.
        """
        if self.conversion is not None:
            stored = self.conversion.encoding
            fitted = None if stored is None else stored.fitted_to(self.input_shapes, self.output_shapes)
            if fitted is None:
                return None
            return replace(fitted, outputs=tuple(map(self._with_current_raw_scales, fitted.outputs)))
        if self.lowered is None or self.target.has_simulate_mode:
            return None
        of_ports = Encoding.of_ports(self.lowered, "even" if self.target.quantizes_ties_to_even else "away")
        if self.tail is None:
            return of_ports
        # The graph ends ahead of the tail, and has its outputs in another order. Those of the host have no scale.
        outputs = []
        for shape, is_hosted in zip(self.output_shapes, self.hosted):
            alike = [decoding for decoding in of_ports.outputs if decoding.shape == shape]
            if not is_hosted and (not alike or alike.count(alike[0]) != len(alike)):
                return replace(of_ports, outputs=())
            outputs.append(OutputDecoding(shape, scale=None) if is_hosted else alike[0])
        return replace(of_ports, outputs=tuple(outputs))

    def _with_current_raw_scales(self, decoding: OutputDecoding) -> OutputDecoding:
        """A layer's final scale is in the checkpoint, which may have changed since the encoding was stored."""
        if self.lowered is None or decoding.scale is None:
            return decoding
        layers = [self.lowered.by_name[name] for name in decoding.raw_scales if name in self.lowered.by_name]
        return replace(decoding, raw_scales={layer.name: decoding.scale * 2.0**layer.exponent for layer in layers})

    @property
    def hosted(self) -> Sequence[bool]:
        """For each output, whether the host computes it."""
        return self.tail.hosted if self.tail else [False] * len(self.output_shapes)

    @property
    def reference_name(self) -> str:
        """What its engines and exports are compared with, for messages."""
        return "simulate mode" if self.target.has_simulate_mode else "the NumPy interpreter"

    def simulate(self, batch: Batch, layers: bool = False, threads: int | None = None) -> Run:
        """The reference of every comparison. Here that is the interpreter; a model with a torch module runs that.

        Each input starts from the initial state. `simulator.reference` has the reference of a sequence.
        """
        tensors = interpreter.run(self.graph, batch)
        if self.tail:
            outputs = self.tail.finish(batch, {name: tensors[name] for name in self.tail.reads})
        else:
            results = interpreter.outputs(self.graph, tensors)
            outputs = [y.astype(dtype) for y, dtype in zip(results, self.output_dtypes())]
        shown = self.layer_shapes if layers else ()
        return Run(outputs, {name: tensors[name].astype(self.layer_dtype(name)) for name in shown})

    def warn_if_unproven(self) -> None:
        """Only a model with code of its own has anything to warn of."""

    def output_dtypes(self) -> list[np.dtype[Any]]:
        """The types in which the graph's outputs are returned: their own, or in simulate mode an exact float."""
        values = [self.graph.values[output.tensor] for output in self.graph.outputs]
        if self.input_types:
            return [np.dtype(value.dtype) for value in values]
        return [np.dtype(np.float32 if value.magnitude <= FLOAT32_EXACT else np.float64) for value in values]

    def layer_dtype(self, name: str) -> type[np.generic]:
        if self.lowered is None:
            return np.float64  # code of unknown meaning may feed the layer anything
        return np.dtype(self.lowered.values[name].dtype).type

    def rows_within(self, values: int, every_layer: bool = False) -> int:
        """How many inputs keep the largest layer, or all the layers together, within so many values."""
        sizes = [*map(math.prod, self.layer_shapes.values()), sum(map(math.prod, self.input_shapes))]
        return max(1, values // (sum(sizes) if every_layer else max(sizes)))


class HoldsModel:
    """An object whose weights can change, such as a trainable module. Wherever a `Model` is taken, this is too."""

    def integer_model(self) -> Model:
        """The model with the weights as they are now. Later changes do not reach it."""
        raise NotImplementedError


def settled(model: Any) -> Any:
    """The present `Model` of an object that holds one, also inside DistributedDataParallel. Any other is returned."""
    inner = model.module if type(model).__name__.endswith("DataParallel") else model
    return inner.integer_model() if isinstance(inner, HoldsModel) else model


def require_runnable(inputs: Sequence[Shape], tensors: Iterable[Shape]) -> None:
    """Refuse a network whose tensors, for one input, would take too much memory."""
    sizes = [1, *map(math.prod, tensors)]
    if max(sizes) > MAX_TENSOR_VALUES or sum(sizes) > MAX_NETWORK_VALUES:
        raise InputError(
            f"for an input of shape {listing(inputs)}, the network's tensors hold {sum(sizes):,} values, and the "
            f"largest {max(sizes):,}. The limits for running it are {MAX_NETWORK_VALUES:,} and "
            f"{MAX_TENSOR_VALUES:,}. Use a smaller input."
        )
