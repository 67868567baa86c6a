"""Where quantization loses a float model's signal, layer by layer.

The quantized model and its float twin (`twin.py`) run on the same data, and each layer's outputs are compared. With
labels, the twin is also scored once for each layer, with only that layer computed as on the chip. SQNR is the ratio of
signal to quantization noise.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from bittrue.files import InputError, values
from bittrue.files.labels import Labels
from bittrue.files.values import HIGHEST, LOWEST, Array, Arrays, Batch
from bittrue.graph.coding import Coding
from bittrue.graph.model import Run, join
from bittrue.importer import conversion_record
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture.captured import capture, with_module
from bittrue.layers.capture.tracing import Compute
from bittrue.layers.linear import FusedSoftwareLinearReLU
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.precision.noise import decibels, energy
from bittrue.simulator.analysis import scored_outputs
from bittrue.simulator.analysis.metrics import Scoring, as_json, as_text
from bittrue.simulator.analysis.model_inputs import ModelInputs
from bittrue.simulator.analysis.scores import Metrics, Score
from bittrue.simulator.analysis.twin import FloatTwin, LayerCall, require_all_called

HEADINGS = ("layer", "weights, dB", "output, dB", "alone, dB", "saturated", "unused range")
MOST_VALUES = 2**23  # that are held for one batch


def _cell(value: float | None, number_format: str) -> str:
    return "-" if value is None else format(value, number_format)


@dataclass(frozen=True)
class LayerNoise:
    """The three ratios are of signal to quantization noise, in dB."""

    name: str
    weight_sqnr: float | None  # None without weights
    output_sqnr: float  # with all the noise of the layers before it
    isolated_sqnr: float  # when it is fed the float model's input
    saturated: float | None  # the share of its values at a limit; None for a wide layer
    unused_range: float | None  # the share of its type's range that its values leave unused
    lost: Metrics | None = None  # how much worse the float model scores when this layer alone is the chip's


def _layer_as_json(layer: LayerNoise) -> dict[str, Any]:
    """JSON has no infinity, which is the ratio of a layer without noise. It is written as text."""
    fields = {}
    for key, value in vars(layer).items():
        is_not_finite = isinstance(value, float) and not math.isfinite(value)
        fields[key] = str(value) if is_not_finite else value
    return fields | {"lost": as_json(layer.lost)}


@dataclass(frozen=True)
class Sensitivity:
    layers: list[LayerNoise]  # the worst `isolated_sqnr` first
    count: int  # of inputs
    float_metrics: Metrics | None = None  # None without labels

    @property
    def main_metric(self) -> str | None:
        """The name of the metric that the table shows."""
        return next(iter(self.float_metrics or ()), None)

    def headings(self) -> list[str]:
        return [*HEADINGS] if self.main_metric is None else [*HEADINGS, f"{self.main_metric} lost"]

    def rows(self) -> list[list[str]]:
        rows = []
        for layer in self.layers:
            ratios = [_cell(ratio, ".1f") for ratio in (layer.weight_sqnr, layer.output_sqnr, layer.isolated_sqnr)]
            shares = [_cell(share, ".1%") for share in (layer.saturated, layer.unused_range)]
            row = [layer.name, *ratios, *shares]
            if self.main_metric is not None and layer.lost:
                row.append(as_text(self.main_metric, layer.lost[self.main_metric]))
            rows.append(row)
        return rows

    def __str__(self) -> str:
        rows = [self.headings(), *self.rows()]
        name_width, *number_widths = (max(len(cell) for cell in column) for column in zip(*rows))
        lines = []
        for name, *numbers in rows:
            aligned = [number.rjust(width) for number, width in zip(numbers, number_widths)]
            lines.append("  ".join([name.ljust(name_width), *aligned]))
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "layers": [_layer_as_json(layer) for layer in self.layers],
            "float_metrics": as_json(self.float_metrics),
        }


@dataclass
class _NoiseTotals:
    """The running totals for one call of a layer, in the chip's numbers."""

    call: LayerCall
    signal_energy: float = 0.0
    noise_energy: float = 0.0
    isolated_noise_energy: float = 0.0
    value_count: int = 0
    saturated_count: int = 0
    largest_magnitude: float = 0.0

    def add(self, float_operands: tuple[Tensor, ...], float_output: Tensor, chip_output: Array) -> None:
        signal = float_output.double().numpy() * self.call.output_unit
        isolated_output = self.call.on_chip(float_operands).numpy()
        self.signal_energy += energy(signal)
        self.noise_energy += energy(chip_output - signal)
        self.isolated_noise_energy += energy(isolated_output - signal)
        self.value_count += chip_output.size
        self.saturated_count += int(((chip_output == HIGHEST) | (chip_output == LOWEST)).sum())
        # 127 uses the whole range, as -128 does.
        self.largest_magnitude = max(self.largest_magnitude, float(chip_output.max()) + 1, -float(chip_output.min()))

    def result(self, name: str, lost: Metrics | None) -> LayerNoise:
        layer = self.call.layer
        has_wide_output = isinstance(layer, QuantizationAwareModule) and layer.wide
        is_wide = has_wide_output or isinstance(layer, FusedSoftwareLinearReLU)
        return LayerNoise(
            name=name,
            weight_sqnr=self.call.weight_sqnr,
            output_sqnr=decibels(self.noise_energy, self.signal_energy),
            isolated_sqnr=decibels(self.isolated_noise_energy, self.signal_energy),
            saturated=None if is_wide else self.saturated_count / self.value_count,
            unused_range=None if is_wide else 1 - self.largest_magnitude / 128,
            lost=lost,
        )


class _NoiseByLayer:
    """The noise of every call of a layer."""

    def __init__(self, twin: FloatTwin) -> None:
        self._twin = twin
        self._totals = {name: _NoiseTotals(call) for name, call in twin.calls.items()}

    def add(self, batch: Batch) -> None:
        rows = self._twin.chip_model.rows_within(MOST_VALUES, every_layer=True)
        for part in values.split(batch, rows):
            self._add_part(part)

    def _add_part(self, batch: Batch) -> None:
        chip_outputs = self._twin.chip_model.simulate(batch, layers=True).layers

        def intercept(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
            output = compute(*operands)
            if name in self._totals:
                without_final_scale = output * 2.0**-layer.exponent
                self._totals[name].add(operands, without_final_scale, chip_outputs[name])
            return output

        self._twin.run(batch, intercept)

    def require_weighted_layers_called(self) -> None:
        weighted = {name: totals for name, totals in self._totals.items() if totals.call.weight_sqnr is not None}
        require_all_called(uncalled=[name for name, totals in weighted.items() if not totals.value_count])

    def results(self, losses: dict[str, Metrics]) -> list[LayerNoise]:
        """The worst layer first."""
        layers = [totals.result(name, losses.get(name)) for name, totals in self._totals.items() if totals.value_count]
        return sorted(layers, key=lambda layer: layer.isolated_sqnr)


class ScoresByLayer:
    """The float model's score, and its score with each layer alone quantized, as `evaluate` would have them.

    If no score was asked for, it is top-1 for as long as the labels are classes, and otherwise there is none.
    """

    def __init__(
        self, layers: Sequence[str], asked: Scoring | None, plan: Callable[[Scoring], scored_outputs.ScoredOutputs]
    ) -> None:
        self._is_asked = asked is not None
        self._scores: dict[str | None, Score] = {}  # None stands for no layer
        with self._unless_impossible():
            self.scored = plan(asked or Scoring())
            new_scores = self.scored.scoring.new_scores(1 + len(layers), self.scored.channel_axis)
            self._scores = dict(zip([None, *layers], new_scores))

    @contextmanager
    def _unless_impossible(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            if self._is_asked:
                raise
            self._scores = {}

    def takes(self, labels: Any) -> bool:
        """Whether `add` will want outputs for a batch with these labels."""
        return bool(self._scores) and labels is not None

    def add(self, decoded_outputs: Callable[[str | None], Arrays], labels: Any) -> None:
        """`decoded_outputs` takes the name of the one layer that is to be quantized."""
        with self._unless_impossible():
            if labels is None:
                raise InputError("a batch has no labels, and the metric needs them. Give (inputs, labels) pairs.")
            for name, score in self._scores.items():
                score.add(self.scored.as_scores(decoded_outputs(name)), labels)

    def results(self) -> tuple[Metrics | None, dict[str, Metrics]]:
        """The float model's metrics, and how much worse they get by each layer."""
        if not self._scores:
            return None, {}
        float_metrics = self.scored.reported(self._scores[None].result())
        sign = 1 if self._scores[None].higher_is_better else -1
        losses = {}
        for name, score in self._scores.items():
            if name is not None:
                metrics = score.result()
                losses[name] = {
                    key: sign * float_value - sign * metrics.get(key, math.nan)
                    for key, float_value in float_metrics.items()
                }
        return float_metrics, losses


def _is_in_training_range(arrays: Arrays) -> bool:
    return all(array.dtype.kind == "f" and np.abs(array).max() <= 1 for array in arrays)


def sensitivity(
    float_model: nn.Module,
    chip_model: nn.Module,
    batches: Iterable[tuple[Arrays, Any]],
    scoring: Scoring | None = None,
    coding: Coding | None = None,
    was_real: bool = False,
) -> Sensitivity:
    """Without a `scoring`, the score is top-1 if every batch has classes as labels, and otherwise there is none.

    `coding` is a converted model's. The batches are encoded, and `was_real` says that the user's data was not.
    """
    remaining = iter(batches)
    first = next(remaining, None)
    if first is None:
        raise InputError("there are no inputs to measure on. Give at least one batch.")
    input_shapes = [array.shape[1:] for array in first[0]]
    twin = FloatTwin(float_model, capture(chip_model, input_shapes))
    noise = _NoiseByLayer(twin)
    model = replace(twin.chip_model, conversion=conversion_record.of_module(chip_model))
    scores = ScoresByLayer(list(twin.calls), scoring, lambda x: scored_outputs.plan(model, x, coding, not was_real))

    def decoded_outputs(batch: Batch, quantized_call: str | None) -> Arrays:
        parts = values.split(batch, twin.chip_model.rows_within(MOST_VALUES))
        return scores.scored.decode(join([Run(twin.outputs(part, quantized_call)) for part in parts]).outputs)

    count = 0
    in_training_range = None  # decided by the first batch that is not all zeros
    for arrays, labels in itertools.chain([first], remaining):
        if in_training_range is None and any(array.any() for array in arrays):
            in_training_range = _is_in_training_range(arrays)
        arrays = values.as_shaped(tuple(arrays), twin.chip_model.input_shapes)
        batch = tuple(values.to_chip(array, "unit" if in_training_range else None) for array in arrays)
        noise.add(batch)
        count += len(batch[0])
        scores.add(functools.partial(decoded_outputs, batch), labels)
    if not count:
        raise InputError("there are no inputs to measure on. Give at least one batch.")

    noise.require_weighted_layers_called()
    float_metrics, losses = scores.results()
    return Sensitivity(noise.results(losses), count, float_metrics)


def sensitivity_on_files(
    float_model: nn.Module, inputs: ModelInputs, labels: Labels | None, scoring: Scoring, coding: Coding | None
) -> Sensitivity:
    """Of the model that `inputs` are read for, which has the `coding`. Without `labels`, nothing is scored."""
    chip_model = with_module(inputs.model).module
    batches = (list(batch) for batch in inputs.batches())
    if labels is None:
        return sensitivity(float_model, chip_model, zip(batches, itertools.repeat(None)))
    label_batches = inputs.label_batches(labels, several=not scoring.is_built_in)
    scoring = replace(scoring, classes=labels.classes)
    was_real = inputs.coding is not None
    return sensitivity(float_model, chip_model, zip(batches, label_batches), scoring, coding, was_real)
