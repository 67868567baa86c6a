"""What the float model's tensors hold on the calibration inputs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bittrue.conversion import calibration
from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.nodes import Input, Network, Node, Weighted
from bittrue.files import InputError

_WORKING_VALUES = 2**22
_TAIL = 512


@dataclass(frozen=True)
class Observed:
    """For each value of a tensor, over all the inputs."""

    low: Tensor
    high: Tensor
    power: Tensor  # the mean square
    active: float  # the share of values that are not zero
    largest: Tensor  # the largest magnitudes in the whole tensor
    count: int  # of all the values seen

    @property
    def peak(self) -> Tensor:
        return torch.maximum(self.high, -self.low)

    @property
    def limit(self) -> float:
        """Where saturating the few largest values costs as much as finer steps gain for the others."""
        tail = self.largest.double()
        saturation = (tail[:, None] - tail).relu().square().sum(0)
        return float(tail[(saturation + self.count * self.active * (tail / 127).square() / 12).argmin()])

    @property
    def sensitivity(self) -> float:
        """What noise of power 1 is, relative to the signal. A ReLU lets it through only where it is active."""
        power = float(self.power.mean())
        return self.active / power if power else 0.0


def _observed(y: Tensor, count: int) -> Observed:
    """The share of some of the `count` inputs."""
    sizes = y.abs().flatten()
    largest = sizes.topk(min(_TAIL, len(sizes)), sorted=False).values
    active = int(y.count_nonzero()) / y[0].numel() / count
    return Observed(y.amin(0), y.amax(0), y.double().square().sum(0) / count, active, largest, len(sizes))


def _merged(old: Observed, new: Observed) -> Observed:
    both = torch.cat([old.largest, new.largest])
    return Observed(
        old.low.minimum(new.low),
        old.high.maximum(new.high),
        old.power + new.power,
        old.active + new.active,
        both.topk(min(_TAIL, len(both))).values,
        old.count + new.count,
    )


def observe(network: Network, samples: Samples) -> dict[Node, Observed]:
    found: dict[Node, Observed] = {}
    largest = max(math.prod(node.shape) for node in network.nodes)
    for batch in zip(*(x.split(max(1, _WORKING_VALUES // largest)) for x in samples)):
        for node, _, y in network.walk(batch):
            new = _observed(y, len(samples[0]))
            if not torch.isfinite(new.peak).all():
                raise InputError(f"{node.origin}: gives NaN or infinity on the calibration inputs. Check their scale.")
            found[node] = _merged(found[node], new) if node in found else new
    return found


def grid_step(node: Input, values: Tensor) -> float | None:
    """The power of two by which the inputs are bytes already, if there is one. Encoding them then loses nothing."""
    values = node.compute(values)
    reach = max(float(values.max()) / 127, -float(values.min()) / 128)
    if reach <= 0:
        return None
    step = 2.0 ** math.ceil(math.log2(reach))
    return step if bool((values / step == (values / step).round()).all()) else None


def probe(network: Network, samples: Samples) -> Samples:
    """As many of the inputs as can be run again and again in little time and memory."""
    values = sum(math.prod(node.shape) for node in network.nodes)
    products = sum(
        node.weight[0].numel() * math.prod(node.shape) for node in network.nodes if isinstance(node, Weighted)
    )
    affordable = max(min(2**24 // values, 2**32 // max(products, 1)), 4)
    return calibration.some(samples, min(len(samples[0]), affordable, 512))
