"""Pair each of a description's layers that has weights with a call in the model, and compare the two.

The description's nodes are visited in order. A layer with weights takes as its *partner* the unpaired call that is most
like it, and its result then counts as that partner's, whatever differences were found. So one mistake is reported
once, and not again at each layer that follows.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, input_name
from bittrue.importer.description.lowering import Lowering
from bittrue.importer.description.operations import IN_ORDER
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.expressions import Expression, ExpressionBuilder
from bittrue.simulator.diff.identities import checkpoint_name
from bittrue.simulator.diff.layer_settings import compare_weighted, have_same_parameters, weighted_op
from bittrue.simulator.diff.sizes import as_2d, as_image_shape
from bittrue.simulator.diff.wiring import Wiring


class Pair(NamedTuple):
    """Two nodes that should have the same values."""

    described: Node
    modelled: Node

    @property
    def model_layer(self) -> str:
        """The model's name for its node. The name of glue starts with a slash, which is dropped."""
        return self.modelled.layer or self.modelled.name[1:]


class _Likeness(NamedTuple):
    """How well a call suits a layer as its partner. Earlier fields weigh more."""

    is_eligible: bool
    has_same_sources: bool
    has_same_input: bool
    has_same_weights: bool
    has_same_name: bool


def _live_nodes(graph: Graph) -> set[str]:
    """Those that an output depends on."""
    return {node.name for node in graph.needed_for(output.tensor for output in graph.outputs)}


def _depends_on_shape(op: ops.Op) -> bool:
    """A 1x1 convolution treats each pixel alone, so it computes the same however the pixels are arranged."""
    if isinstance(op, ops.Conv):
        is_padded = any(before or after for before, after in op.padding)
        return as_2d(op.kernel) != (1, 1) or as_2d(op.stride) != (1, 1) or is_padded
    return isinstance(op, ops.ConvTranspose)


class Matching:
    """With `by_position`, a layer may be paired with a call that has its sources, even if it has other weights."""

    def __init__(self, model: Graph, lowered: Lowering, *, by_position: bool) -> None:
        self.model = model
        self.lowered = lowered
        self.pairs: list[Pair] = []  # in the description's order
        self.differences: list[Difference] = []
        self.unpaired = {node.name: node for node in model.nodes if isinstance(node.op, ops.Weighted)}
        self.live_in_model = _live_nodes(model)
        self.affected_sources: set[str] = set()  # those with a difference in or before them

        self._by_position = by_position
        self._live_in_description = _live_nodes(lowered.graph)
        self._builder = ExpressionBuilder()
        self.modelled = self._expressions_of_model()  # this and the next are by the name of the tensor
        self.described = {input_name(0): self.modelled[input_name(0)]}
        self.labels = {self.described[input_name(0)].key: "input"}  # the layer whose result each expression is
        self.wiring = Wiring(model, lowered, self.labels)
        for node in lowered.graph.nodes:
            self._visit(node)

    def record(self, differences: Iterable[Difference]) -> None:
        """A step that several layers read is compared for each, and reported once."""
        for difference in differences:
            if difference not in self.differences:
                self.differences.append(difference)

    def is_affected(self, expression: Expression) -> bool:
        """Whether a difference has been found ahead of it, which may have changed its shape."""
        return not expression.sources.isdisjoint(self.affected_sources)

    def _expressions_of_model(self) -> dict[str, Expression]:
        expressions = {name: self._builder.source(name, name) for name in (*self.model.inputs, *self.unpaired)}
        for node in self.model.nodes:
            if not isinstance(node.op, ops.Weighted):
                operands = [expressions[tensor] for tensor in node.inputs]
                expressions[node.name] = self._builder.result_of(self.model, node, operands)
        return expressions

    def _visit(self, node: Node) -> None:
        if isinstance(node.op, ops.Weighted):
            result = self._visit_weighted(node)
        else:
            operands = [self.described[tensor] for tensor in node.inputs]
            result = self._builder.result_of(self.lowered.graph, node, operands)
        self.described[node.name] = result
        label = self.lowered.origins[node.name].label
        if node.name == label:  # the layer's last node
            self.labels[result.key] = label

    def _visit_weighted(self, node: Node) -> Expression:
        layer = self.lowered.origins[node.name]
        partner = self._choose_partner(node)
        source = f"the description's layer {layer.label}"
        if partner:
            source = partner.name
            del self.unpaired[partner.name]
            self.pairs.append(Pair(node, partner))
        # A layer that reaches no output may be there only to use up weights that the model never calls.
        matters = node.name in self._live_in_description or source in self.live_in_model or not self.lowered.is_complete
        differences = []
        if matters and partner:
            differences = list(self._compare(Site(layer, partner.name), node, partner))
        elif matters:
            differences = [self._extra_layer(Site(layer), node)]
        self.record(differences)
        if differences or self.is_affected(self.described[node.inputs[0]]):
            self.affected_sources.add(source)
        return self._builder.source(source, node.name)

    def _has_same_name(self, node: Node, call: Node) -> bool:
        return checkpoint_name(call.name) == self.lowered.keys[node.name]

    def _has_weights_of(self, node: Node, call: Node) -> bool:
        return self._has_same_name(node, call) or have_same_parameters(weighted_op(node), weighted_op(call))

    def _likeness(self, node: Node, call: Node) -> _Likeness:
        described_input = self.described[node.inputs[0]]
        modelled_input = self.modelled[call.inputs[0]]
        has_same_sources = described_input.sources == modelled_input.sources
        has_same_weights = self._has_weights_of(node, call)
        return _Likeness(
            is_eligible=has_same_weights or (self._by_position and has_same_sources),
            has_same_sources=has_same_sources,
            has_same_input=described_input.key == modelled_input.key,
            has_same_weights=has_same_weights,
            has_same_name=self._has_same_name(node, call),
        )

    def _choose_partner(self, node: Node) -> Node | None:
        best = max(self.unpaired.values(), key=lambda call: self._likeness(node, call), default=None)
        return best if best and self._likeness(node, best).is_eligible else None

    def _extra_layer(self, site: Site, node: Node) -> Difference:
        weights = self.lowered.keys[node.name]
        message = f"it applies the weights of {weights}, and the model has no call of that layer left to match it."
        fix = "Remove the layer, or call it in the model."
        return site.difference("extra layer", message, fix, keys=["weight_source"])

    def _wrong_weights(self, site: Site, node: Node, partner: Node) -> Difference:
        weights = self.lowered.keys[node.name]
        message = f"it stands where the model has {partner.name}, and it gets the weights of {weights}."
        if site.layer.weight_source is None:
            fix = f"{IN_ORDER}: list them in that order, or define the model's layers in the order of the description."
        else:
            fix = "Correct its weight_source."
        return site.difference("order of weights", message, fix, keys=["weight_source", "sequence"])

    def _compare_input_shapes(self, site: Site, node: Node, partner: Node) -> Iterator[Difference]:
        """For layers that read the same values."""
        described = self.described[node.inputs[0]]
        modelled = self.modelled[partner.inputs[0]]
        actual = self.lowered.graph.operand(node).shape
        wanted = self.model.operand(partner).shape
        shape_matters = _depends_on_shape(node.op) or _depends_on_shape(partner.op)
        differs_here = shape_matters and as_image_shape(actual) != as_image_shape(wanted)
        differs_earlier = described.shaped_key != modelled.shaped_key
        if not (differs_here or differs_earlier):
            return
        if described.op is None and math.prod(actual) == math.prod(wanted):
            message = f"the description arranges its input as {actual}, and the model as {wanted}."
            fix = f"Set in_dim: {list(wanted[1:])}."
        else:
            message = "the description and the model reshape its input in different ways."
            fix = "Give in_dim the sizes that the model's input has ahead of any pooling."
        yield site.difference("shape", message, fix, keys=["in_dim", "in_channels", "flatten"])

    def _compare(self, site: Site, node: Node, partner: Node) -> Iterator[Difference]:
        has_right_weights = self._has_weights_of(node, partner)
        if not has_right_weights:
            yield self._wrong_weights(site, node, partner)
        described_input = self.described[node.inputs[0]]
        in_wiring = list(self.wiring.explain(site, described_input, self.modelled[partner.inputs[0]]))
        yield from in_wiring
        if not (in_wiring or self.is_affected(described_input)):
            yield from self._compare_input_shapes(site, node, partner)
        yield from compare_weighted(site, node, partner, has_right_weights=has_right_weights)
