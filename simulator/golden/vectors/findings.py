"""What each vector shows of a model: the faults that it exposes, and the corners and channels that it reaches."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bittrue.exporter.tflite import definitions
from bittrue.files import InputError
from bittrue.files.values import Batch, split
from bittrue.graph import interpreter
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model
from bittrue.graph.passes.states import with_states_as_ports
from bittrue.graph.stream import Stream
from bittrue.importer.tflite.reading import to_graph
from bittrue.simulator.builds.other_devices import layers_computed_differently
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.golden.vectors import faults
from bittrue.targets.tflite_micro.target import MicroBuild

Flags = NDArray[np.bool_]  # one for each vector
Key = tuple[str, str]  # a layer, and the name of a fault or a corner

_VALUES_AT_ONCE = 2**20


@dataclass
class Findings:
    faults: dict[Key, Flags] = field(default_factory=dict)  # whether the layer's values expose it
    corners: dict[Key, Flags] = field(default_factory=dict)
    # By layer, with a column for each channel: whether any of its values is not 0.
    channels: dict[str, Flags] = field(default_factory=dict)

    def select(self, rows: list[int]) -> "Findings":
        """Of these vectors alone."""
        return Findings(
            {key: flags[rows] for key, flags in self.faults.items()},
            {key: flags[rows] for key, flags in self.corners.items()},
            {layer: flags[rows] for layer, flags in self.channels.items()},
        )


def _concatenated(parts: list[dict[Any, Flags]]) -> dict[Any, Flags]:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def join(several: list[Findings]) -> Findings:
    """Of the vectors of each, one after the other."""
    return Findings(
        _concatenated([findings.faults for findings in several]),
        _concatenated([findings.corners for findings in several]),
        _concatenated([findings.channels for findings in several]),
    )


def _variants(model: Model) -> dict[str, Graph]:
    """Only a build of tflite-micro forms multipliers from scales. Its model is read again as a faulty build would."""
    if isinstance(model.target, MicroBuild) and definitions.has_definitions(model.graph):
        network = definitions.to_network(model.graph, model.target.name)
        with suppress(InputError):  # a multiplier on the very edge of what the kernels take
            return {"the multiplier in the other precision": to_graph(network, model.target.in_other_precision())}
    return {}


def _for_each_vector(flags: NDArray[np.bool_]) -> Flags:
    return np.asarray(flags.reshape(len(flags), -1).any(1))


def _states_found(model: Model, sequence: Batch) -> Batch:
    """For each state, what each input of the sequence finds in it."""
    engine = open_engine(model, threads=1)
    assert isinstance(engine, Stream)
    found = []
    for one_input in split(sequence, 1):
        found.append(engine.state)
        engine.run(one_input)
    return tuple(np.concatenate(rows) for rows in zip(*found))


class Examiner:
    """For a model that is a sequence, each batch is one. A fault is planted in each step by itself."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._graph = self._as_examined(model.graph)
        self._channel_axis = model.target.channel_axis or 0  # where a file decides, they are mostly first
        self._variants: dict[str, dict[str, Graph]] = {layer.name: {} for layer in model.graph.layers}
        for name, variant in _variants(model).items():
            for layer in layers_computed_differently(model.graph, variant):  # in any other, it is proven harmless
                self._variants[layer][name] = self._as_examined(variant)

    def _as_examined(self, graph: Graph) -> Graph:
        return with_states_as_ports(graph) if self._model.is_sequence else graph

    def _active_channels(self, values: np.ndarray, zero_point: int) -> Flags:
        axis = 1 if self._channel_axis == 0 else -1
        by_channel = np.moveaxis(values != zero_point, axis, 1)
        return np.asarray(by_channel.reshape(*by_channel.shape[:2], -1).any(2))

    def _examine_piece(self, batch: Batch) -> Findings:
        tensors = interpreter.run(self._graph, batch)
        found = Findings()
        for layer in self._graph.layers:
            right = tensors[layer.name]
            by_name = {}  # the last of each kind counts. An LSTM has one for each of its time steps
            for fault in faults.plant(self._graph, layer, tensors, self._variants[layer.name]):
                if fault.corner:
                    found.corners[layer.name, fault.corner] = _for_each_vector(fault.values != tensors[fault.node.name])
                by_name[fault.name] = fault
            for fault in by_name.values():
                faulty = faults.layer_result(layer, fault, tensors)
                found.faults[layer.name, fault.name] = _for_each_vector(faulty != right)
            found.channels[layer.name] = self._active_channels(right, layer.value.zero_point)
        return found

    def examine(self, batch: Batch) -> Findings:
        if self._model.is_sequence:
            batch = (*batch, *_states_found(self._model, batch))
        values_per_input = sum(math.prod(value.shape) for value in self._graph.values.values())
        rows = max(1, _VALUES_AT_ONCE // values_per_input)
        return join([self._examine_piece(piece) for piece in split(batch, rows)])


def _counts_by_name(chosen: dict[Key, Flags], random: dict[Key, Flags]) -> dict[str, dict[str, int]]:
    """For each fault or corner: in how many layers it is possible, and in how many each set of vectors shows it."""
    counts: dict[str, dict[str, int]] = {}
    for key, flags in chosen.items():
        row = counts.setdefault(key[1], {"possible": 0, "chosen": 0, "random": 0})
        row["possible"] += 1
        row["chosen"] += bool(flags.any())
        row["random"] += bool(random[key].any())
    return counts


def summarize(chosen: Findings, random: Findings) -> dict[str, Any]:
    """The coverage of the chosen vectors as JSON, beside that of as many random ones."""

    def active_channels(findings: Findings) -> int:
        return sum(int(flags.any(0).sum()) for flags in findings.channels.values())

    channels = {
        "possible": sum(flags.shape[1] for flags in chosen.channels.values()),
        "chosen": active_channels(chosen),
        "random": active_channels(random),
    }
    missed = [{"layer": layer, "fault": name} for (layer, name), flags in chosen.faults.items() if not flags.any()]
    return {
        "corners": {"active channel": channels, **_counts_by_name(chosen.corners, random.corners)},
        "faults": _counts_by_name(chosen.faults, random.faults),
        "missed": missed,
    }
