"""What the float graph's tensors hold on the calibration inputs. Memory does not grow with their number."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.conversion import calibration
from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Input, Node, Weighted
from bittrue.files import InputError

_VALUES_PER_BATCH = 2**22  # in the largest tensor
_KEPT_MAGNITUDES = 512

_PROBE_VALUES = 2**24  # in all tensors together
_PROBE_PRODUCTS = 2**32
_FEWEST_PROBE_INPUTS = 4
_MOST_PROBE_INPUTS = 512


@dataclass(frozen=True)
class Observed:
    """The statistics of one tensor. The first three have its shape, and are taken over the inputs."""

    low: Tensor
    high: Tensor
    power: Tensor  # the mean square
    nonzero_share: float
    largest: Tensor  # the largest magnitudes that were seen anywhere in the tensor
    count: int  # of all the values seen

    @property
    def peak(self) -> Tensor:
        return torch.maximum(self.high, -self.low)

    @property
    def best_limit(self) -> float:
        """The magnitude to saturate at: the one with the least sum of squared saturation and rounding errors."""
        limits = self.largest.double()
        saturation_error = (limits[:, None] - limits).relu().square().sum(0)
        rounding_error = self.count * self.nonzero_share * (limits / 127).square() / 12
        return float(limits[(saturation_error + rounding_error).argmin()])

    @property
    def sensitivity(self) -> float:
        """The relative noise that noise of power 1 amounts to. A ReLU lets it through only where it is active."""
        power = float(self.power.mean())
        return self.nonzero_share / power if power else 0.0


def headroom(values_seen: float) -> float:
    """The factor by which other inputs may exceed a range. It is the larger, the fewer values the range is from."""
    return 1 + 1.25 * values_seen**-0.25


def _of_batch(results: Tensor, total_inputs: int) -> Observed:
    """One batch's part of the statistics. The means are divided by all the inputs, so that the parts add up."""
    magnitudes = results.abs().flatten()
    return Observed(
        low=results.amin(0),
        high=results.amax(0),
        power=results.double().square().sum(0) / total_inputs,
        nonzero_share=int(results.count_nonzero()) / results[0].numel() / total_inputs,
        largest=magnitudes.topk(min(_KEPT_MAGNITUDES, len(magnitudes)), sorted=False).values,
        count=len(magnitudes),
    )


def _merged(old: Observed, new: Observed) -> Observed:
    magnitudes = torch.cat([old.largest, new.largest])
    return Observed(
        low=old.low.minimum(new.low),
        high=old.high.maximum(new.high),
        power=old.power + new.power,
        nonzero_share=old.nonzero_share + new.nonzero_share,
        largest=magnitudes.topk(min(_KEPT_MAGNITUDES, len(magnitudes))).values,
        count=old.count + new.count,
    )


def observe(graph: FloatGraph, samples: Samples) -> dict[Node, Observed]:
    largest_tensor = max(math.prod(node.shape) for node in graph.nodes)
    batch_size = max(1, _VALUES_PER_BATCH // largest_tensor)
    observed: dict[Node, Observed] = {}
    for batch in zip(*(inputs.split(batch_size) for inputs in samples)):
        for node, _, results in graph.walk(batch):
            part = _of_batch(results, total_inputs=len(samples[0]))
            if not torch.isfinite(part.peak).all():
                raise InputError(f"{node.origin}: gives NaN or infinity on the calibration inputs. Check their scale.")
            observed[node] = _merged(observed[node], part) if node in observed else part
    return observed


def lossless_step(node: Input, inputs: Tensor, bits: int = 8) -> float | None:
    """The power of two of which all inputs are multiples that fit these bits, if there is one. It encodes exactly."""
    values = node.compute(inputs)
    half = 2 ** (bits - 1)
    least_step = max(float(values.max()) / (half - 1), -float(values.min()) / half)
    if least_step <= 0:
        return None
    step = 2.0 ** math.ceil(math.log2(least_step))
    multiples = values / step
    return step if bool((multiples == multiples.round()).all()) else None


def affordable_inputs(graph: FloatGraph) -> int:
    """As many as can be run again and again in little time and memory."""
    values = sum(math.prod(node.shape) for node in graph.nodes)
    layers = [node for node in graph.nodes if isinstance(node, Weighted)]
    products = sum(layer.weight[0].numel() * math.prod(layer.shape) for layer in layers)
    affordable = min(_PROBE_VALUES // values, _PROBE_PRODUCTS // max(products, 1))
    return min(max(affordable, _FEWEST_PROBE_INPUTS), _MOST_PROBE_INPUTS)


def probe(graph: FloatGraph, samples: Samples) -> Samples:
    """The inputs on which noise is measured."""
    return calibration.some(samples, min(affordable_inputs(graph), len(samples[0])))
