"""`sensitivity` for a TFLite or quantized ONNX model, against the float model that it was made from.

The two share no layers, so `pairing.py` finds the float tensor that each layer stands for. The figures are then those
of `sensitivity.py`, in real numbers.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files import InputError, values
from bittrue.files.labels import Labels
from bittrue.files.values import Array, Arrays, Batch
from bittrue.graph import ops
from bittrue.graph.coding import Coding
from bittrue.graph.encoding.ports import InputEncoding, along_channels
from bittrue.graph.model import Model, Run, join
from bittrue.precision.noise import decibels, energy
from bittrue.simulator.analysis import pairing, scored_outputs
from bittrue.simulator.analysis.encoded_or_real import type_rules_out_real_data
from bittrue.simulator.analysis.float_tensors import FloatRun
from bittrue.simulator.analysis.metrics import Scoring
from bittrue.simulator.analysis.model_inputs import ModelInputs, quantize_input
from bittrue.simulator.analysis.scores import Metrics
from bittrue.simulator.analysis.sensitivity import MOST_VALUES, LayerNoise, ScoresByLayer, Sensitivity

_ROWS_TO_PAIR_ON = 16


class Inputs(NamedTuple):
    """The same batch for both models."""

    real: Batch
    encoded: Batch

    def split(self, rows: int) -> Iterator["Inputs"]:
        return map(Inputs, values.split(self.real, rows), values.split(self.encoded, rows))

    def tensors(self) -> list[Tensor]:
        return [torch.from_numpy(np.array(x, order="C")) for x in self.real]


@dataclass
class _Totals:
    """The running totals for one layer."""

    value: ops.Value
    signal_energy: float = 0.0
    noise_energy: float = 0.0
    isolated_noise_energy: float = 0.0
    value_count: int = 0
    saturated_count: int = 0
    lowest: float = np.inf
    highest: float = -np.inf

    def add(self, signal: Tensor, integers: Tensor, isolated: Tensor) -> None:
        self.signal_energy += energy(signal)
        self.noise_energy += energy(pairing.real_rows(integers, self.value) - signal)
        self.isolated_noise_energy += energy(pairing.real_rows(isolated, self.value) - signal)
        self.value_count += integers.numel()
        self.lowest = min(self.lowest, float(integers.min()))
        self.highest = max(self.highest, float(integers.max()))
        if self.value.scale is not None:
            limits = np.iinfo(self.value.dtype)
            for limit in {limits.min, limits.max} - {self.value.zero_point}:  # a ReLU's zeros are no saturation
                self.saturated_count += int((integers == limit).sum())

    def result(self, name: str, weight_sqnr: float | None, lost: Metrics | None) -> LayerNoise:
        saturated = unused_range = None
        if self.value.scale is not None:
            limits = np.iinfo(self.value.dtype)
            saturated = self.saturated_count / self.value_count
            unused_range = 1 - (self.highest - self.lowest) / (limits.max - limits.min)
        output_sqnr = decibels(self.noise_energy, self.signal_energy)
        isolated_sqnr = decibels(self.isolated_noise_energy, self.signal_energy)
        return LayerNoise(name, weight_sqnr, output_sqnr, isolated_sqnr, saturated, unused_range, lost)


class _PairedModels:
    def __init__(self, float_model: nn.Module, model: Model, first: Inputs) -> None:
        self._float_model = float_model
        self._graph = model.graph
        self._rows = model.rows_within(MOST_VALUES, every_layer=True)
        sample = next(first.split(min(self._rows, _ROWS_TO_PAIR_ON)))
        run = FloatRun(float_model, sample.tensors())
        self.pairs = pairing.pair(self._graph, sample.encoded, run.tensors)
        layers = [layer for layer in self._graph.layers if layer.name in self.pairs]
        if all(self.pairs[layer.name].number < len(sample.real) for layer in layers):
            raise InputError(
                "no layer's result resembles a tensor of the float model. Give the model that was quantized, with its "
                "weights, and real data whose first batch is not constant."
            )
        self._weight_sqnr = {x.name: pairing.weight_sqnr(x, self.pairs[x.name], run.weights) for x in layers}
        self._totals = {layer.name: _Totals(layer.value) for layer in layers}

    def _float_tensors(self, part: Inputs) -> dict[int, Tensor]:
        wanted = {partner.number: partner for partner in self.pairs.values()}
        tensors = FloatRun(self._float_model, part.tensors(), wanted).tensors
        for number, partner in wanted.items():
            if number not in tensors or tensors[number].numel() != len(part.real[0]) * np.prod(partner.shape):
                raise InputError(
                    "the float model makes other calls for another batch, so its tensors cannot be followed."
                )
        return tensors

    def measure(self, inputs: Inputs, is_scored: bool) -> dict[str | None, Arrays]:
        """Add to the totals. If `is_scored`, this gives the float model's outputs with each layer alone quantized."""
        runs: dict[str | None, list[Run]] = {name: [] for name in (None, *self.pairs)} if is_scored else {}
        for part in inputs.split(self._rows):
            tensors = self._float_tensors(part)
            results = pairing.layer_results(self._graph, part.encoded, {}, {})
            isolated = pairing.layer_results(self._graph, part.encoded, self.pairs, tensors)
            for name, partner in self.pairs.items():
                self._totals[name].add(partner.in_layer_layout(tensors[partner.number]), results[name], isolated[name])
            for quantized, parts in runs.items():
                replaced = None
                if quantized is not None:
                    partner = self.pairs[quantized]
                    rows = pairing.real_rows(isolated[quantized], self._graph.values[quantized])
                    replaced = partner.number, partner.in_float_layout(rows, tensors[partner.number])
                parts.append(Run(FloatRun(self._float_model, part.tensors(), (), replaced).outputs))
        return {name: join(parts).outputs for name, parts in runs.items()}

    def results(self, losses: dict[str, Metrics]) -> list[LayerNoise]:
        """The worst layer first."""
        layers = [x.result(name, self._weight_sqnr[name], losses.get(name)) for name, x in self._totals.items()]
        return sorted(layers, key=lambda layer: layer.isolated_sqnr)


def sensitivity(
    float_model: nn.Module,
    model: Model,
    batches: Iterable[tuple[Inputs, Any]],
    scoring: Scoring | None,
    coding: Coding | None,
) -> Sensitivity:
    """Without a `scoring`, the score is top-1 if every batch has classes as labels, and otherwise there is none."""
    remaining = iter(batches)
    first = next(remaining, None)
    if first is None:
        raise InputError("there are no inputs to measure on. Give at least one batch.")
    models = _PairedModels(float_model, model, first[0])
    scores = ScoresByLayer(list(models.pairs), scoring, lambda asked: scored_outputs.plan(model, asked, coding, False))
    count = 0
    for inputs, labels in itertools.chain([first], remaining):
        outputs = models.measure(inputs, is_scored=scores.takes(labels))
        scores.add(outputs.__getitem__, labels)
        count += len(inputs.real[0])
    float_metrics, losses = scores.results()
    return Sensitivity(models.results(losses), count, float_metrics)


class InputReader:
    """Makes the inputs of both models from those of either.

    A file from another tool does not tell its float model's layout. That is the file's own if the model takes it, and
    otherwise has the channels first.
    """

    def __init__(self, float_model: nn.Module, model: Model, coding: Coding | None) -> None:
        self._model = model
        self._coding = coding
        self._ports = list(model.graph.inputs.values())
        self._has_channels_first = False
        if coding is None and any(len(port.shape) > 1 for port in self._ports):
            zeros = [np.zeros((2, *port.shape), np.float32) for port in self._ports]
            self._has_channels_first = not _takes(float_model, zeros) and _takes(float_model, _channels_first(zeros))

    def from_real(self, arrays: Arrays) -> Inputs:
        model = self._model
        if self._coding is not None:
            real = self._coding.floats(tuple(arrays))
            encoded = values.as_batch(self._coding.encoded(real), model.input_shapes, model.input_types)
            return Inputs(tuple(map(_as_float_model_takes_it, real, self._ports)), encoded)
        if self._has_channels_first and values.shapes_of(tuple(arrays)) != model.input_shapes:
            arrays = [np.moveaxis(x, 1, -1) for x in arrays]
        stored = values.as_shaped(tuple(arrays), model.input_shapes)
        encoded = tuple(quantize_input(model, index, x) for index, x in enumerate(stored))
        real = [x.astype(np.float32) for x in stored]
        return Inputs(tuple(_channels_first(real) if self._has_channels_first else real), encoded)

    def from_encoded(self, encoded: Batch) -> Inputs:
        encoding = None if self._coding is None else self._coding.encoding
        if encoding is None:
            rows = (pairing.real_rows(torch.tensor(x), port) for x, port in zip(encoded, self._ports))
            real = [row.reshape(x.shape).numpy() for row, x in zip(rows, encoded)]
        else:
            real = list(map(_before_encoding, encoding.inputs, encoded))
        real = list(map(_as_float_model_takes_it, real, self._ports))
        return Inputs(tuple(_channels_first(real) if self._has_channels_first else real), encoded)

    def from_either(self, arrays: Arrays) -> Inputs:
        """They are real, unless they have the very integer types that the model takes."""
        model = self._model
        types = tuple(x.dtype.name for x in arrays)
        is_encoded = types == model.input_types and all(x.dtype.kind != "f" for x in arrays)
        if is_encoded and model.conversion is not None:
            is_encoded = type_rules_out_real_data(types[0], model.conversion.calibration)
        if is_encoded:
            return self.from_encoded(values.as_batch(tuple(arrays), model.input_shapes, model.input_types))
        return self.from_real(arrays)


def _before_encoding(encoding: InputEncoding, encoded: Array) -> Array:
    """The real data that these integers stand for. The port's own scale may not tell that, if a sensor's are kept."""
    positions = np.arange(math.prod(encoding.shape)).reshape(1, *encoding.shape)
    for move in encoding.layout:  # in a TFLite file, it only reorders
        positions = move(positions)
    integers = encoded.reshape(len(encoded), -1)[:, positions.ravel().argsort()].reshape(-1, *encoding.shape)
    if encoding.scale is None:
        return integers.astype(np.float32)
    scale = along_channels(encoding.scale, len(encoding.shape), encoding.axis)
    origin = along_channels(encoding.origin, len(encoding.shape), encoding.axis)
    return ((integers.astype(np.float64) - encoding.zero_point) * scale + origin).astype(np.float32)


def _as_float_model_takes_it(real: Array, port: ops.Value) -> Array:
    """An input of int32 without a scale holds indices, as for embeddings."""
    return real.astype(np.int64) if port.dtype == "int32" and port.scale is None else real


def _channels_first(arrays: Sequence[Array]) -> Arrays:
    return [np.moveaxis(x, -1, 1) for x in arrays]


def _takes(float_model: nn.Module, arrays: Arrays) -> bool:
    try:
        FloatRun(float_model, [torch.from_numpy(x.copy()) for x in arrays], wanted=())
    except InputError:
        return False
    return True


def sensitivity_on_files(
    float_model: nn.Module, inputs: ModelInputs, labels: Labels | None, scoring: Scoring, coding: Coding | None
) -> Sensitivity:
    """Of the model that `inputs` are read for, which has the `coding`. Without `labels`, nothing is scored."""
    reader = InputReader(float_model, inputs.model, coding)
    if inputs.coding is not None or inputs.files.input_range == "real":
        batches = (reader.from_real(list(batch)) for batch in inputs.real_batches())
    else:
        batches = (reader.from_encoded(batch) for batch in inputs.batches())
    if labels is None:
        return sensitivity(float_model, inputs.model, zip(batches, itertools.repeat(None)), None, coding)
    label_batches = inputs.label_batches(labels, several=not scoring.is_built_in)
    scoring = replace(scoring, classes=labels.classes)
    return sensitivity(float_model, inputs.model, zip(batches, label_batches), scoring, coding)
