"""Each tensor's scale and zero point, and each layer's integers."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.nodes import Activation, Glue, Input, Network, Node, Quantized, Weighted, rows
from bittrue.conversion.tflite_micro.nodes import Clamp, Operator
from bittrue.files import InputError
from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph import ops

_LARGEST_BIAS = 2**29  # which leaves an int32 room for the products
_NOISE_INPUTS = 32


class Grid(NamedTuple):
    scale: float
    zero_point: int

    @classmethod
    def over(cls, low: float, high: float) -> "Grid":
        """Zero is always one of its values."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32(max((high - low) / 255, 1e-12) if high > low else 1 / 255))
        return cls(scale, LOWEST - round(low / scale))


def limits_of(node: object) -> tuple[float, float] | None:
    """Of a step that clamps, or of a layer's own activation."""
    if isinstance(node, Quantized):
        return node.limits
    if isinstance(node, Clamp):
        return node.low, node.high
    if isinstance(node, Activation):
        return 0 if node.function else -(node.ceiling or math.inf), node.ceiling or math.inf
    return None


def _keeps_values(node: object) -> bool:
    return isinstance(node, Glue) or (isinstance(node, Operator) and node.kind == "MAX_POOL_2D")


def _sharers(network: Network, node: Node) -> tuple[list[Node], Quantized | None]:
    """The tensors from here on that hold this one's values, and any step after them that has the file's scale."""
    chain = [node]
    while _keeps_values(reader := network.only_reader(chain[-1])):
        assert isinstance(reader, Node)
        chain.append(reader)
    readers = network.readers(chain[-1])
    marks = [x for x in readers if isinstance(x, Quantized)]
    return chain, max(marks, key=lambda x: x.scale) if marks and len(marks) == len(readers) else None


def saturation_after(network: Network, node: Node) -> tuple[float, float]:
    """The limits to which a QDQ file saturates the node's result before anything computes with it."""
    _, mark = _sharers(network, node)
    return (-math.inf, math.inf) if mark is None else mark.limits


def noise_for(network: Network) -> Samples:
    """Inputs of many strengths within the ranges that the file gives them, in place of a calibration."""
    generator, found = torch.Generator().manual_seed(0), []
    for x in network.inputs:
        if (mark := _sharers(network, x)[1]) is None:
            raise InputError(f"{x.origin}: the file gives it no scale. Add --calibration X.npy, some real inputs.")
        low, high = mark.limits
        strengths = torch.linspace(0.1, 0.5, _NOISE_INPUTS).reshape(-1, *[1] * len(x.shape))
        noise = torch.randn(_NOISE_INPUTS, *x.shape, generator=generator) * strengths
        found.append(((noise + 0.5) * (high - low) + low).clamp(low, high))
    return tuple(found)


class Scales:
    def __init__(self, network: Network, samples: Samples, are_real: bool) -> None:
        self._network, self._are_real, self._observed = network, are_real, statistics.observe(network, samples)
        self._steps = {x: statistics.grid_step(x, values) for x, values in zip(network.inputs, samples)}
        self.calibrated: list[Node] = []  # those that the file has no scale for

    def _implied(self, node: Node) -> Quantized | None:
        """A clamp stays within its operand's range, and so does a mean, for which real inputs tell a better one."""
        stays = type(node) in (Activation, Clamp) or (getattr(node, "kind", None) == "MEAN" and not self._are_real)
        source = node.inputs[0] if stays else None
        while _keeps_values(source) and source and len(source.inputs) == 1:
            source = source.inputs[0]
        return source if isinstance(source, Quantized) else self._implied(source) if source else None

    def grid(self, node: Node) -> Grid:
        """Parts that are joined must share a grid, so each takes that of the whole."""
        chain, mark = _sharers(self._network, node)
        if mark:
            return Grid(mark.scale, mark.zero_point)
        if known := self._implied(node):
            return Grid(known.scale, known.zero_point)
        self.calibrated.append(node)
        whole = next((x for x in reversed(chain) if isinstance(getattr(x, "op", None), ops.Concat)), node)
        if isinstance(whole, Input) and (step := self._steps[whole]):
            return Grid(step, 0)
        seen, (floor, ceiling) = self._observed[whole], limits_of(whole) or (-math.inf, math.inf)
        is_output = any(output.node is chain[-1] for output in self._network.outputs)
        low, high = float(seen.low.min()), float(seen.high.max())
        if (seen.largest == seen.largest.max()).sum() > 2:  # a peak that recurs is a bound, such as an image's white
            return Grid.over(low, high)
        limit = math.inf if is_output else seen.limit
        room = 1 + 1.25 * seen.count**-0.25
        return Grid.over(max(max(low, -limit) * room, floor), min(min(high, limit) * room, ceiling))


def weight_steps(weight: Tensor, bias: Tensor, input_scale: float, given: Tensor | None = None) -> Array:
    """For each output channel. Those that a file gives are kept, where int8 and int32 hold the results."""
    each = rows(weight, 0).double()
    steps = torch.maximum(each.abs().amax(1) / HIGHEST, bias.abs() / input_scale / _LARGEST_BIAS)
    if given is not None:
        fits = (each.amax(1) < (HIGHEST + 0.5) * given) & (each.amin(1) > (LOWEST - 0.5) * given)
        steps = given.double().where(fits & (bias.abs() < 4 * _LARGEST_BIAS * input_scale * given), steps)
    return steps.where(steps > 0, steps.max() if steps.any() else 1.0).clamp(min=1e-20).float().numpy()


def correct_biases(network: Network, probe: Samples) -> dict[Weighted, Tensor]:
    """For each layer, a bias that makes up for the mean error of its rounded weights."""
    found = {}
    for node, operands, _ in network.walk(probe):
        if isinstance(node, Weighted) and node.steps is None:
            bias = torch.zeros(len(node.weight)) if node.bias is None else node.bias
            steps = node.by_row(torch.from_numpy(weight_steps(node.weight, 0 * bias, 1.0)))
            error = node.sums(operands[0].mean(0, True), (node.weight / steps).round() * steps - node.weight, None)
            found[node] = bias - rows(error, node.channel_axis or 1).mean(1)
    return found
