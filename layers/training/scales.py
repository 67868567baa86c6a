"""From each layer's own threshold to scales that fit together.

A tensor at scale e holds the float model's values divided by 2**e. Only a layer with weights can change the scale, so
tensors that are added, concatenated, pooled or fed to one shared layer form a group with one scale.
"""

from collections.abc import Iterable

from torch import nn

from bittrue.files import listing, warn
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.eltwise import Eltwise
from bittrue.layers.training.wiring import Source, Wiring
from bittrue.layers.weighted import QuantizationAwareModule


def _rescales(layer: Source) -> bool:
    return isinstance(layer, QuantizationAwareModule) and layer.op is not None


def _works_at_any_scale(layer: ChipLayer) -> bool:
    """Bitwise layers and those that run in software do not."""
    if isinstance(layer, QuantizationAwareModule):
        return True
    return isinstance(layer, Eltwise) and layer.kind in ("add", "sub")


def _threshold(layer: ChipLayer) -> float:
    return float(layer.get_parameter("activation_threshold"))


def _groups(wiring: Wiring) -> dict[Source, frozenset[Source]]:
    """The group of each layer's result. A group that holds None, the network's input, has to stay at scale 0."""
    groups: dict[Source, frozenset[Source]] = {None: frozenset([None])}

    def unite(members: Iterable[Source]) -> None:
        united = frozenset().union(*(groups.get(member, frozenset([member])) for member in members))
        groups.update(dict.fromkeys(united, united))

    for layer, flow in wiring.feeds.items():
        unite([layer])
        unite(flow.sources)  # a layer reads all its inputs at one scale
        if not _rescales(layer):
            unite([layer, *flow.sources])
        # These stay at the input's scale. An output that also feeds a layer can have no final scale.
        unite([None, *flow.fixed, *(flow.sources & wiring.outputs)])
        if not _works_at_any_scale(layer):
            unite([None, layer])
    return groups


def apply(model: nn.Module, wiring: Wiring) -> None:
    """Give each group the largest threshold of its members, and set the layers' shifts, biases and final scales."""
    groups = _groups(wiring)
    names = {layer: label(name) for name, layer in chip_layers(model).items()}
    fed = {layer: flow.sources for layer, flow in wiring.feeds.items()}
    thresholds = {layer: _threshold(layer) for layer in fed if _rescales(layer) or isinstance(layer, Eltwise)}

    def scale(source: Source) -> float:
        group = groups[source]
        if None in group:
            return 0.0
        return max((thresholds[member] for member in group if member in thresholds), default=0.0)

    saturating = [names[layer] for layer, threshold in thresholds.items() if threshold > scale(layer)]
    if saturating:
        warn(
            f"{listing(saturating)}: the values pass ±1, but must keep the input's scale, so they will saturate. They "
            "are joined with the input or a constant, are outputs that also feed a layer, or meet an operation that "
            "depends on scale."
        )
    for layer, sources in fed.items():
        input_scale = scale(next(iter(sources), None))
        output_scale = scale(layer)
        if isinstance(layer, Eltwise):
            layer.activation_threshold.data.fill_(output_scale)
        elif isinstance(layer, QuantizationAwareModule) and layer.op is not None:
            layer.assign(activation_threshold=output_scale - input_scale)
            layer.calibrated = True
            if layer.op.bias is not None:
                layer.op.bias.data.mul_(2.0**-input_scale)
            if layer.wide:  # it has no shift to change the scale with
                output_scale = input_scale
        if isinstance(layer, Eltwise | QuantizationAwareModule):
            layer.set_exponent(output_scale if layer in wiring.outputs else 0.0)
