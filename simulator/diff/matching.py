"""Pairing a description's layers with the model's, by their weights and inputs, and comparing each pair."""

import math
from collections.abc import Iterator

from bittrue.files import listing
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node, input_name
from bittrue.importer.description.lowering import Lowering
from bittrue.importer.description.operations import IN_ORDER
from bittrue.simulator.diff import differences
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.terms import Term, Terms, as_image, seen_shape
from bittrue.simulator.diff.wiring import Wiring, spelt
from bittrue.targets.max7800x.description import Layer


def _live(graph: Graph) -> set[str]:
    return {node.name for node in graph.needed_for(output.tensor for output in graph.outputs)}


def _sees_shape(op: ops.Op) -> bool:
    """A 1x1 convolution treats each pixel alone, so it computes the same however they are arranged."""
    if isinstance(op, ops.Conv):
        return (as_image(op.kernel), as_image(op.stride)) != ((1, 1), (1, 1)) or any(map(any, op.padding))
    return isinstance(op, ops.ConvTranspose)


class Matching:
    """With `by_place`, a layer is taken for the one in its place in the model, even if it has another's weights."""

    def __init__(self, model: Graph, lowered: Lowering, by_place: bool) -> None:
        self.pairs: list[tuple[Node, Node]] = []  # the description's node and the model's, in the description's order
        self.differences: list[Difference] = []
        self.left_to_host: list[ops.Op] = []  # the model's steps after the description's outputs
        self._model, self._lowered, self._by_place = model, lowered, by_place
        self._terms, self._live, self._their_live = Terms(), _live(lowered.graph), _live(model)
        self._unpaired = {node.name: node for node in model.nodes if isinstance(node.op, ops.Weighted)}
        self._theirs = {name: self._terms.source(name, name) for name in (*model.inputs, *self._unpaired)}
        for node in (node for node in model.nodes if node.name not in self._unpaired):
            self._theirs[node.name] = self._terms.of(model, node, [self._theirs[x] for x in node.inputs])
        self._ours = {input_name(0): self._theirs[input_name(0)]}
        self._labels = {self._ours[input_name(0)].key: "input"}
        self._wiring = Wiring(model, lowered, self._labels)
        self._affected: set[str] = set()  # the sources with a difference in or before them
        for node in lowered.graph.nodes:
            self._visit(node)
        if lowered.is_complete:
            self._record(self._outputs())

    def _record(self, found: Iterator[Difference]) -> bool:
        listed = list(found)
        self.differences += [x for x in dict.fromkeys(listed) if x not in self.differences]
        return bool(listed)

    def _visit(self, node: Node) -> None:
        operands, layer = [self._ours[x] for x in node.inputs], self._lowered.origins[node.name]
        if not isinstance(node.op, ops.Weighted):
            term = self._terms.of(self._lowered.graph, node, operands)
        else:
            partner = self._partner(node, operands[0])
            name = partner.name if partner else f"the description's layer {layer.label}"
            term, affected = self._terms.source(name, node.name), bool(operands[0].sources & self._affected)
            if partner:
                self.pairs.append((node, self._unpaired.pop(partner.name)))
            # A layer that reaches no output may be there only to use up weights that the model never calls.
            if node.name in self._live or name in self._their_live or not self._lowered.is_complete:
                site = Site(layer, name if partner else None)
                affected |= self._record(self._compared(site, node, partner, affected))
            self._affected |= {name} if affected else set()
        self._ours[node.name] = term
        if node.name == layer.label:
            self._labels[term.key] = layer.label

    def _has_weights_of(self, node: Node, theirs: Node) -> bool:
        named = theirs.name.partition("#")[0] == self._lowered.keys[node.name]
        return named or differences.same_parameters(node.op, theirs.op)

    def _partner(self, node: Node, operand: Term) -> Node | None:
        def likeness(theirs: Node) -> tuple[bool, ...]:
            other = self._theirs[theirs.inputs[0]]
            placed, own = other.sources == operand.sources, self._has_weights_of(node, theirs)
            named = theirs.name.partition("#")[0] == self._lowered.keys[node.name]
            eligible = own or (self._by_place and placed)
            return (eligible, placed, other.key == operand.key, own, named)

        best = max(self._unpaired.values(), key=likeness, default=None)
        return best if best and likeness(best)[0] else None

    def _compared(self, site: Site, node: Node, partner: Node | None, affected: bool) -> Iterator[Difference]:
        key = self._lowered.keys[node.name]
        if partner is None:
            message = f"it applies the weights of {key}, and the model has no call of that layer left to match it."
            yield site.say("extra layer", "weight_source", message, "Remove the layer, or call it in the model.")
            return
        own = self._has_weights_of(node, partner)
        if not own:
            message = f"it stands where the model has {partner.name}, and it gets the weights of {key}."
            fix = f"{IN_ORDER}: list them in that order, or define the model's layers in the order of the description."
            fix = "Correct its weight_source." if site.layer.weight_source is not None else fix
            yield site.say("order of weights", "weight_source sequence", message, fix)
        ours, theirs = self._ours[node.inputs[0]], self._theirs[partner.inputs[0]]
        found = list(self._wiring.explain(site, ours, theirs))
        shape, wanted = self._lowered.graph.operand(node).shape, self._model.operand(partner).shape
        reshaped = seen_shape(shape) != seen_shape(wanted) and (_sees_shape(node.op) or _sees_shape(partner.op))
        # Any difference further up may change shapes, and has been said.
        if not (found or affected) and (ours.shaped_key != theirs.shaped_key or reshaped):
            message = f"the description arranges its input as {shape}, and the model as {wanted}."
            fix = f"Set in_dim: {list(wanted[1:])}."
            if ours.op is not None or math.prod(shape) != math.prod(wanted):
                message = "the description and the model reshape its input in different ways."
                fix = "Give in_dim the sizes that the model's input has ahead of any pooling."
            found.append(site.say("shape", "in_dim in_channels flatten", message, fix))
        yield from found
        yield from differences.of_weighted(site, node, partner, own)

    def _wanted_outputs(self, offered: set[int]) -> list[Term]:
        """The model's outputs as the chip has them: ahead of the host's glue, unless the description does that too."""
        wanted: dict[int, Term] = {}
        pending = {output.tensor for output in self._model.outputs}
        for node in reversed(self._model.nodes):
            term = self._theirs[node.name]
            is_glue = isinstance(node.op, ops.Reshape) or not (node.layer or isinstance(node.op, ops.Pool))
            if node.name in pending and term.key not in offered and is_glue:
                pending.update(node.inputs)
                self.left_to_host.append(node.op)
            elif node.name in pending:
                wanted |= {part.key: part for part in _joined_parts(term)}
        given = self._theirs[input_name(0)]
        if input_name(0) in pending and given.key in offered:  # otherwise the host has it anyway
            wanted[given.key] = given
        return list(reversed(wanted.values()))

    def _joined_output(self, layer: Layer) -> Iterator[Difference]:
        """The host cannot tell the parts of one output apart, so their order counts if the model joins them too."""
        ours, site = self._ours[layer.label], Site(layer, None)
        keys = [part.key for part in _joined_parts(ours)]
        joins = [x for x in self._theirs.values() if x.node in self._their_live and x.op == ops.Concat(0)]
        alike = [x for x in joins if {part.key for part in x.parts} == set(keys)]
        if len(keys) == 1 or any(x.key == ours.key for x in alike):
            return
        if alike:
            yield from self._wiring.explain(site, ours, alike[-1])
        elif len(set(keys)) < len(keys):
            message = f"the description puts out {spelt(ours)}, and the model has each part once."
            yield site.say("output", "in_sequences", message, "List each layer once in in_sequences.")

    def _outputs(self) -> Iterator[Difference]:
        layers = self._lowered.description.layers
        yield from (found for layer in layers if layer.output for found in self._joined_output(layer))
        offered = {
            x.key: (x, layer) for layer in layers if layer.output for x in _joined_parts(self._ours[layer.label])
        }
        wanted = self._wanted_outputs(set(offered))
        missing = [term for term in wanted if term.key not in offered]
        by_key = {term.key: term for term in wanted}
        for ours, layer in offered.values():
            site = Site(layer, None)
            near = [x for x in missing if x.sources == ours.sources or (x.op and ours.op and x.sources & ours.sources)]
            theirs = by_key.get(ours.key) or next(iter(near), None)
            if theirs is None:
                fix = "Remove output: true." if layer is not layers[-1] else "End the description with an output."
                message = f"the description puts out {spelt(ours)}, and the model does not."
                yield site.say("output", "output in_sequences", message, fix)
                continue
            missing = [term for term in missing if term is not theirs]
            found = list(self._wiring.explain(site, ours, theirs))
            if ours.shaped_key != theirs.shaped_key and not (found or ours.sources & self._affected):
                message = f"the description and the model arrange the data of {spelt(ours)} in different shapes."
                found.append(site.say("shape", "in_dim", message, "Give in_dim the model's sizes."))
            if ours.op is not None and len(_joined_parts(self._ours[layer.label])) == 1 and theirs.op is not None:
                self.pairs.append((self._lowered.graph.by_name[ours.node], self._model.by_name[theirs.node]))
            yield from found
        by_label = {layer.label: layer for layer in layers}
        for term in missing:
            layer = by_label.get(self._labels.get(term.key, ""), layers[-1])
            fix = "Add output: true." if term.key in self._labels else "Add a layer that computes it, as an output."
            message = f"the model puts out {spelt(term)}, and the description does not."
            yield Site(layer, None).say("output", "output", message, fix)
        if absent := [name for name in self._unpaired if name in self._their_live]:
            message = f"the model calls {listing(absent)}, and no layer of the description stands for that."
            fix = "Add a layer for each call; a second call of one layer takes weight_source."
            yield Site(layers[-1], None).say("missing layer", "", message, fix)


def _joined_parts(term: Term) -> tuple[Term, ...]:
    """It is all the same whether the chip or the host joins outputs."""
    return term.parts if term.op == ops.Concat(0) else (term,)
