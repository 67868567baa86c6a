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


def _threshold(layer: ChipLayer) -> float:
    return float(layer.get_parameter("activation_threshold"))


def _groups(wiring: Wiring) -> dict[Source, frozenset[Source]]:
    """A group that holds None, the network's input, has to stay at scale 0."""
    groups: dict[Source, frozenset[Source]] = {None: frozenset([None])}

    def unite(members: Iterable[Source]) -> None:
        united = frozenset().union(*(groups.get(member, frozenset([member])) for member in members))
        groups.update(dict.fromkeys(united, united))

    for layer, flow in wiring.feeds.items():
        unite([layer])
        unite([*flow.sources, *(() if _rescales(layer) else (layer,))])
        # Bitwise and software layers work at one scale only; and what feeds a layer can have no final scale.
        scalable = isinstance(layer, QuantizationAwareModule) or (
            isinstance(layer, Eltwise) and layer.kind in ("add", "sub")
        )
        unite([None, *flow.fixed, *(flow.sources & wiring.outputs), *(() if scalable else (layer,))])
    return groups


def apply(model: nn.Module, wiring: Wiring) -> None:
    groups, names = _groups(wiring), {layer: label(name) for name, layer in chip_layers(model).items()}
    fed = {layer: flow.sources for layer, flow in wiring.feeds.items()}
    wishes = {layer: _threshold(layer) for layer in fed if _rescales(layer) or isinstance(layer, Eltwise)}

    def scale(source: Source) -> float:
        return 0.0 if None in groups[source] else max((wishes[x] for x in groups[source] if x in wishes), default=0.0)

    if cramped := [names[layer] for layer, wish in wishes.items() if wish > scale(layer)]:
        warn(
            f"{listing(cramped)}: the values pass ±1, but must keep the input's scale, so they will saturate. They are "
            "joined with the input or a constant, are outputs that also feed a layer, or meet an operation that "
            "depends on scale."
        )
    for layer, sources in fed.items():
        before, after = scale(next(iter(sources), None)), scale(layer)
        if isinstance(layer, Eltwise):
            layer.activation_threshold.data.fill_(after)
        elif isinstance(layer, QuantizationAwareModule) and layer.op is not None:
            layer.assign(activation_threshold=after - before)
            layer.calibrated = True
            if layer.op.bias is not None:
                layer.op.bias.data.mul_(2.0**-before)
            after = before if layer.wide else after  # a wide layer has no shift to change the scale with
        if isinstance(layer, Eltwise | QuantizationAwareModule):
            layer.set_exponent(after if layer in wiring.outputs else 0.0)
