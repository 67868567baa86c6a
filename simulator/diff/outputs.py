"""Compare what a description and its model return, once their layers are matched.

The chip only leaves tensors in memory, and the host reshapes, joins and scales them. So the outputs are compared as
sets of *parts*: a concatenation counts as its operands, and the model's glue after its last layers is set aside.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bittrue.files import listing
from bittrue.graph import ops
from bittrue.graph.graph import Node, input_name
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.expressions import CHANNEL_CONCAT, Expression
from bittrue.simulator.diff.matching import Matching, Pair
from bittrue.simulator.diff.wiring import as_text
from bittrue.targets.max7800x.description import Layer


class _DescribedPart(NamedTuple):
    expression: Expression
    layer: Layer  # the output layer that it is, or is part of


def _can_be_left_to_host(node: Node) -> bool:
    """Pooling is the chip's work, even where the model does it with a plain torch function."""
    if isinstance(node.op, ops.Reshape):
        return True
    return node.layer is None and not isinstance(node.op, ops.Pool)


def _is_near(modelled: Expression, described: Expression) -> bool:
    """Whether the described part is likely meant to be this one."""
    if modelled.sources == described.sources:
        return True
    both_have_steps = modelled.op is not None and described.op is not None
    return both_have_steps and not modelled.sources.isdisjoint(described.sources)


class _OutputComparison:
    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._layers = matching.lowered.description.layers
        self._output_layers = [layer for layer in self._layers if layer.output]
        self._described: dict[int, _DescribedPart] = {}  # by their keys
        for layer in self._output_layers:
            for part in matching.described[layer.label].concatenated_parts:
                self._described[part.key] = _DescribedPart(part, layer)
        self.left_to_host: list[ops.Op] = []
        self._modelled = self._find_modelled_parts()

    def _find_modelled_parts(self) -> dict[int, Expression]:
        """Go back from the model's outputs through the host's glue, unless the description takes that step too."""
        matching = self._matching
        parts: dict[int, Expression] = {}
        pending = {output.tensor for output in matching.model.outputs}
        for node in reversed(matching.model.nodes):
            if node.name not in pending:
                continue
            expression = matching.modelled[node.name]
            if _can_be_left_to_host(node) and expression.key not in self._described:
                pending.update(node.inputs)
                self.left_to_host.append(node.op)
            else:
                parts.update({part.key: part for part in expression.concatenated_parts})
        network_input = matching.modelled[input_name(0)]
        if input_name(0) in pending and network_input.key in self._described:  # otherwise the host has it anyway
            parts[network_input.key] = network_input
        return dict(reversed(parts.items()))

    def _concatenations_of(self, keys: set[int]) -> list[Expression]:
        """The model's concatenations of exactly these parts, in any order."""
        found = []
        for expression in self._matching.modelled.values():
            is_live_concatenation = expression.op == CHANNEL_CONCAT and expression.node in self._matching.live_in_model
            if is_live_concatenation and {part.key for part in expression.operands} == keys:
                found.append(expression)
        return found

    def _compare_order_of_parts(self, layer: Layer) -> Iterator[Difference]:
        """The host cannot tell the parts of one output apart, so their order counts if the model joins them too."""
        described = self._matching.described[layer.label]
        keys = [part.key for part in described.concatenated_parts]
        candidates = self._concatenations_of(set(keys))
        if len(keys) == 1 or any(candidate.key == described.key for candidate in candidates):
            return
        if candidates:
            yield from self._matching.wiring.explain(Site(layer), described, candidates[-1])
        elif len(set(keys)) < len(keys):
            message = f"the description puts out {as_text(described)}, and the model has each part once."
            fix = "List each layer once in in_sequences."
            yield Site(layer).difference("output", message, fix, keys=["in_sequences"])

    def _extra_output(self, part: _DescribedPart) -> Difference:
        is_last_layer = part.layer is self._layers[-1]
        fix = "End the description with an output." if is_last_layer else "Remove output: true."
        message = f"the description puts out {as_text(part.expression)}, and the model does not."
        return Site(part.layer).difference("output", message, fix, keys=["output", "in_sequences"])

    def _compare_part(self, part: _DescribedPart, modelled: Expression) -> Iterator[Difference]:
        site = Site(part.layer)
        described = part.expression
        in_wiring = list(self._matching.wiring.explain(site, described, modelled))
        yield from in_wiring
        if described.shaped_key != modelled.shaped_key and not (in_wiring or self._matching.is_affected(described)):
            message = f"the description and the model arrange the data of {as_text(described)} in different shapes."
            yield site.difference("shape", message, "Give in_dim the model's sizes.", keys=["in_dim"])

    def _pair_last_steps(self, part: _DescribedPart, modelled: Expression) -> None:
        """An output that ends in a step without weights is in no pair yet, so its values would not be compared."""
        matching = self._matching
        is_whole_output = len(matching.described[part.layer.label].concatenated_parts) == 1
        if is_whole_output and part.expression.op is not None and modelled.op is not None:
            described_node = matching.lowered.graph.by_name[part.expression.node]
            matching.pairs.append(Pair(described_node, matching.model.by_name[modelled.node]))

    def _missing_output(self, modelled: Expression) -> Difference:
        label = self._matching.labels.get(modelled.key)
        layer = next((layer for layer in reversed(self._layers) if layer.label == label), self._layers[-1])
        fix = "Add a layer that computes it, as an output." if label is None else "Add output: true."
        message = f"the model puts out {as_text(modelled)}, and the description does not."
        return Site(layer).difference("output", message, fix, keys=["output"])

    def _missing_layers(self) -> Iterator[Difference]:
        calls = [name for name in self._matching.unpaired if name in self._matching.live_in_model]
        if calls:
            message = f"the model calls {listing(calls)}, and no layer of the description stands for that."
            fix = "Add a layer for each call; a second call of one layer takes weight_source."
            yield Site(self._layers[-1]).difference("missing layer", message, fix)

    def differences(self) -> Iterator[Difference]:
        for layer in self._output_layers:
            yield from self._compare_order_of_parts(layer)
        missing = {key: part for key, part in self._modelled.items() if key not in self._described}
        for key, part in self._described.items():
            nearest = next((other for other in missing.values() if _is_near(other, part.expression)), None)
            modelled = self._modelled.get(key, nearest)
            if modelled is None:
                yield self._extra_output(part)
                continue
            missing.pop(modelled.key, None)
            self._pair_last_steps(part, modelled)
            yield from self._compare_part(part, modelled)
        for modelled in missing.values():
            yield self._missing_output(modelled)
        yield from self._missing_layers()


def match_outputs(matching: Matching) -> list[ops.Op]:
    """Add the outputs' differences and pairs to the matching. Returns the model's steps that are left to the host."""
    comparison = _OutputComparison(matching)
    matching.record(comparison.differences())
    return comparison.left_to_host
