"""Where quantization loses a float model's signal, layer by layer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from bittrue.files import InputError, values
from bittrue.files.values import HIGHEST, LOWEST, Array, Arrays, Batch, split
from bittrue.graph.model import Run, join
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture.captured import capture
from bittrue.layers.capture.tracing import Compute
from bittrue.layers.linear import FusedSoftwareLinearReLU
from bittrue.precision.noise import decibels, energy
from bittrue.simulator.analysis.metrics import Metrics, Scoring, as_json, as_text
from bittrue.simulator.analysis.twin import Call, Twin, require_met


@dataclass(frozen=True)
class LayerNoise:
    """The three ratios are of signal to quantization noise, in dB."""

    name: str
    weight_sqnr: float | None  # None without weights
    output_sqnr: float  # with all the noise of the layers before it
    isolated_sqnr: float  # when it is fed the float model's input
    saturated: float | None  # the share of its values at a limit; None for a wide layer
    unused_range: float | None  # the share of -128..127 beyond its largest magnitude
    lost: Metrics | None = None  # how much worse the float model scores when this layer alone is the chip's


@dataclass(frozen=True)
class Sensitivity:
    layers: list[LayerNoise]  # the worst `isolated_sqnr` first
    count: int  # of inputs
    float_metrics: Metrics | None = None  # None without labels

    def _main(self) -> list[str]:
        return list(self.float_metrics or ())[:1]

    def headings(self) -> list[str]:
        return [*HEADINGS, *(f"{name} lost" for name in self._main())]

    def rows(self) -> list[list[str]]:
        def cell(value: float | None, form: str) -> str:
            return "-" if value is None else format(value, form)

        return [
            [
                x.name,
                *(cell(v, ".1f") for v in (x.weight_sqnr, x.output_sqnr, x.isolated_sqnr)),
                *(cell(v, ".1%") for v in (x.saturated, x.unused_range)),
                *(as_text(name, x.lost[name]) for name in self._main() if x.lost),
            ]
            for x in self.layers
        ]

    def __str__(self) -> str:
        rows = [self.headings(), *self.rows()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)

    def to_json(self) -> dict[str, Any]:
        def finite(value: Any) -> Any:
            return str(value) if isinstance(value, float) and not math.isfinite(value) else value

        return {
            "count": self.count,
            "layers": [
                {key: finite(x) for key, x in vars(layer).items()} | {"lost": as_json(layer.lost)}
                for layer in self.layers
            ],
            "float_metrics": as_json(self.float_metrics),
        }


HEADINGS = ("layer", "weights, dB", "output, dB", "alone, dB", "saturated", "unused range")


@dataclass
class _Noise:
    call: Call
    energies: NDArray[np.float64] = field(default_factory=lambda: np.zeros(3))  # signal, noise, noise alone
    values: int = 0
    saturated: int = 0
    largest: float = 0

    def add(self, real: Tensor, operands: tuple[Tensor, ...], chip: Array) -> None:
        alone = self.call.alone(operands).numpy()
        signal = real.double().numpy() * self.call.unit
        self.energies += [energy(signal), energy(chip - signal), energy(alone - signal)]
        self.values += chip.size
        self.saturated += int(((chip == HIGHEST) | (chip == LOWEST)).sum())
        self.largest = max(self.largest, float(chip.max()) + 1, -float(chip.min()))

    def result(self, name: str, lost: Metrics | None) -> LayerNoise:
        layer, (signal, noise, alone) = self.call.layer, self.energies.tolist()
        is_byte = not (getattr(layer, "wide", False) or isinstance(layer, FusedSoftwareLinearReLU))
        saturated, unused = (self.saturated / self.values, 1 - self.largest / 128) if is_byte else (None, None)
        ratios = decibels(noise, signal), decibels(alone, signal)
        return LayerNoise(name, self.call.weight_sqnr, *ratios, saturated, unused, lost)


class _Scores:
    """The float model's score, and its score with each layer alone computed as on the chip."""

    def __init__(self, twin: Twin, scoring: Scoring) -> None:
        names = [None, *twin.calls]
        self._twin, self._scores = twin, dict(zip(names, scoring.start(len(names), 1)))

    def add(self, whole: Batch, labels: Any) -> None:
        if labels is None:
            raise InputError("a batch has no labels, and the metric needs them. Give (inputs, labels) pairs.")
        parts = list(split(whole, self._twin.chip.rows_within(2**23)))
        for name, score in self._scores.items():
            score.add(join([Run(self._twin.outputs(part, name)) for part in parts]).outputs, labels)

    def results(self) -> tuple[Metrics, dict[str | None, Metrics]]:
        """The float model's, and what each layer loses of it."""
        found = {name: score.result() for name, score in self._scores.items()}
        whole, sign = found.pop(None), 1 if self._scores[None].higher_is_better else -1
        return whole, {
            name: {key: sign * x - sign * own.get(key, math.nan) for key, x in whole.items()}
            for name, own in found.items()
        }


def sensitivity(
    float_model: nn.Module, chip_model: nn.Module, batches: Iterable[tuple[Arrays, Any]], scoring: Scoring | None = None
) -> Sensitivity:
    """Without a `scoring`, the score is top-1 if every batch has classes as labels, and otherwise there is none."""
    count, in_training_range, scores = 0, None, None
    for arrays, labels in batches:
        if not count:
            twin = Twin(float_model, capture(chip_model, [x.shape[1:] for x in arrays]))
            noises = {name: _Noise(call) for name, call in twin.calls.items()}
            scores = _Scores(twin, scoring or Scoring())
        if in_training_range is None and any(x.any() for x in arrays):  # zeros do not tell
            in_training_range = all(x.dtype.kind == "f" and np.abs(x).max() <= 1 for x in arrays)
        arrays = values.as_shaped(tuple(arrays), twin.chip.input_shapes)
        whole = tuple(values.to_chip(x, "unit" if in_training_range else None) for x in arrays)
        for batch in split(whole, twin.chip.rows_within(2**23, every_layer=True)):
            _add_batch(twin, noises, batch)
            count += len(batch[0])
        try:
            if scores:
                scores.add(whole, labels)
        except InputError:
            if scoring:
                raise
            scores = None
    if not count:
        raise InputError("there are no inputs to measure on. Give at least one batch.")
    require_met([name for name, x in noises.items() if not x.values and x.call.weight_sqnr is not None])
    metrics, lost = scores.results() if scores else (None, {})
    results = [noise.result(name, lost.get(name)) for name, noise in noises.items() if noise.values]
    return Sensitivity(sorted(results, key=lambda layer: layer.isolated_sqnr), count, metrics)


def _add_batch(twin: Twin, noises: dict[str, _Noise], batch: Batch) -> None:
    chip = twin.chip.simulate(batch, layers=True).layers

    def watch(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
        y = compute(*operands)
        if name in noises:
            noises[name].add(y * 2.0**-layer.exponent, operands, chip[name])
        return y

    twin.run(batch, watch)
