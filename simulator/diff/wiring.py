"""Explain why two expressions differ: in pooling, cropping or an element-wise step, or in what they are made from.

Both are followed backwards from their last step for as long as they have the same form, and each step that differs on
the way is reported. Where the forms part, the layer reads the wrong tensors, and the fix gives it new `in_sequences`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bittrue.files import listing
from bittrue.graph import ops
from bittrue.graph.graph import Graph, input_name
from bittrue.importer.description.lowering import Lowering
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.expressions import CHANNEL_CONCAT, Expression, first_commuting_operand
from bittrue.simulator.diff.layer_settings import cropping_difference, pooling_difference


def _pooling(expression: Expression) -> ops.Pool | None:
    """Its last step, if that pools."""
    return expression.op if isinstance(expression.op, ops.Pool) else None


def _cropping(expression: Expression) -> ops.Take | None:
    """Its last step, if that takes a run of rows."""
    op = expression.op
    if isinstance(op, ops.Take) and op.axis == 1 and op.as_slice is not None and op.as_slice.step == 1:
        return op
    return None


def _is_merge(expression: Expression) -> bool:
    """Whether its last step has several operands: it is element-wise, or a concatenation."""
    return isinstance(expression.op, ops.Elementwise) or expression.op == CHANNEL_CONCAT


def _step_name(op: ops.Op) -> str:
    return op.kind if isinstance(op, ops.Elementwise) else type(op).__name__.lower()


def as_text(expression: Expression, depth: int = 3) -> str:
    """Such as `add(conv1, pool(conv2))`, with the model's names. Below `depth` steps, only the sources are named."""
    sources = listing(sorted("the input" if name == input_name(0) else name for name in expression.sources))
    if expression.op is None:
        return sources
    if depth == 0:
        return f"... {sources}"
    operands = listing(as_text(operand, depth - 1) for operand in expression.operands)
    return f"{_step_name(expression.op)}({operands})"


def _layers_to_read(wanted: Expression, labels: Mapping[int, str]) -> list[str] | None:
    """The `in_sequences` with which one layer gets this expression. None if one layer cannot take all its steps."""
    if wanted.key in labels:
        return [labels[wanted.key]]
    if not (_is_merge(wanted) or _pooling(wanted) or _cropping(wanted)):
        return None
    layers = []
    for operand in wanted.operands:
        if _is_merge(wanted) and _is_merge(operand):
            return None
        for_operand = _layers_to_read(operand, labels)
        if for_operand is None:
            return None
        layers += for_operand
    return layers


def _is_pooled_in_other_order(pools_last: Expression, pools_first: Expression) -> bool:
    """Whether one is pool(add(a, b)) and the other add(pool(a), pool(b)), for some element-wise step."""
    if not (isinstance(pools_first.op, ops.Elementwise) and all(map(_pooling, pools_first.operands))):
        return False
    return _pooling(pools_last) is not None and pools_last.operands[0].op == pools_first.op


def _sorted_by_sources(operands: Sequence[Expression], start: int | None) -> list[Expression]:
    """Sort the operands from `start` on, so that those of two steps line up even where their keys differ."""
    if start is None:
        return list(operands)
    return [*operands[:start], *sorted(operands[start:], key=lambda operand: sorted(operand.sources))]


@dataclass(frozen=True)
class Wiring:
    model: Graph
    lowered: Lowering
    labels: Mapping[int, str]  # by the key of an expression, the description's layer whose result it is

    def _site_of_last_step(self, site: Site, described: Expression) -> Site:
        """That step may be in an earlier layer, one without weights."""
        layer = self.lowered.origins[described.node]
        return site if layer is site.layer else Site(layer)

    def _rewiring_fix(self, site: Site, modelled: Expression) -> str:
        other_layers = {key: label for key, label in self.labels.items() if label != site.layer.label}
        layers = _layers_to_read(modelled, other_layers)
        if not layers:
            return "Make the model's steps with the description's layers, or change the model."
        setting = f"in_sequences: [{', '.join(layers)}]"
        if site.layer.eltwise and modelled.op == CHANNEL_CONCAT:
            return f"Set {setting} and no eltwise."
        if not site.layer.eltwise and isinstance(modelled.op, ops.Elementwise) and len(layers) > 1:
            return f"Set {setting} and eltwise: {modelled.op.kind}."
        return f"Set {setting}."

    def _wrong_inputs(self, site: Site, described: Expression, modelled: Expression) -> Difference:
        passthroughs = [name for part in (described, *described.operands) for name in part.passthroughs]
        layers = [self.lowered.origins[name] for name in passthroughs]
        detours = [
            f"layer {layer.label} on line {layer.line_of('in_sequences')}"
            for layer in layers
            if layer is not site.layer
        ]
        reads = as_text(described)
        if detours:
            reads += f" (by way of {listing(dict.fromkeys(detours))})"
        message = f"the description reads {reads}, and the model reads {as_text(modelled)}."
        return site.difference("wiring", message, self._rewiring_fix(site, modelled), keys=["in_sequences", "eltwise"])

    def _names_wrong_operand(
        self, site: Site, described: Expression, modelled: Expression, all_modelled: Sequence[Expression]
    ) -> bool:
        """Whether this layer is to blame for an operand that comes from other sources than the model's."""
        if described.sources == modelled.sources:
            return False
        if described.op is None or described.op != modelled.op:
            return True
        # The operand ends in the right step. If an earlier layer takes that step, the wrong source is that layer's,
        # unless the operand is right in itself, and only stands in the wrong position.
        is_from_earlier_layer = self._site_of_last_step(site, described).layer.index < site.layer.index
        is_misplaced = any(described.key == operand.key for operand in all_modelled)
        return is_misplaced or not is_from_earlier_layer

    def _compare_merges(self, site: Site, described: Expression, modelled: Expression) -> Iterator[Difference]:
        actual = described.op
        wanted = modelled.op
        if isinstance(actual, ops.Elementwise) and isinstance(wanted, ops.Elementwise) and actual != wanted:
            fix = f"Use {wanted.kind} in place of {actual.kind}."
            yield site.contrast("element-wise", actual.kind, wanted.kind, fix, keys=["eltwise"])
        start = first_commuting_operand(wanted)
        if start is not None and actual != wanted:  # the order that another step gave its operands says nothing
            start = 0
        described_operands = _sorted_by_sources(described.operands, start)
        modelled_operands = _sorted_by_sources(modelled.operands, start)
        pairs = list(zip(described_operands, modelled_operands))
        has_same_form = type(actual) is type(wanted) and len(described_operands) == len(modelled_operands)
        if not has_same_form or any(self._names_wrong_operand(site, *pair, modelled_operands) for pair in pairs):
            yield self._wrong_inputs(site, described, modelled)
            return
        for described_operand, modelled_operand in pairs:
            yield from self.explain(site, described_operand, modelled_operand)

    def _compare_pooling(self, site: Site, described: Expression, modelled: Expression) -> Iterator[Difference]:
        """One of the two, at least, ends in pooling."""
        actual = _pooling(described)
        wanted = _pooling(modelled)
        if actual:
            site = self._site_of_last_step(site, described)
            described = described.operands[0]
        if wanted:
            modelled = modelled.operands[0]
        if actual != wanted:
            yield pooling_difference(site, actual, wanted)
        yield from self.explain(site, described, modelled)

    def _compare_cropping(self, site: Site, described: Expression, modelled: Expression) -> Iterator[Difference]:
        """One of the two, at least, ends in cropping."""
        actual = _cropping(described)
        wanted = _cropping(modelled)
        rows = 0
        if actual:
            site = self._site_of_last_step(site, described)
            described = described.operands[0]
        if wanted:
            rows = self.model.operand(self.model.by_name[modelled.node]).shape[1]
            modelled = modelled.operands[0]
        if actual != wanted:
            yield cropping_difference(site, actual, wanted, rows)
        yield from self.explain(site, described, modelled)

    def _pooling_order(self, site: Site, described: Expression, modelled: Expression) -> Difference | None:
        if _is_pooled_in_other_order(pools_last=described, pools_first=modelled):
            message = "the description pools after the element-wise step, and the model before it."
            fix = "Set pool_first: true."
        elif _is_pooled_in_other_order(pools_last=modelled, pools_first=described):
            message = "the description pools before the element-wise step, and the model after it."
            fix = "Set pool_first: false."
        else:
            return None
        site = self._site_of_last_step(site, described)
        return site.difference("pooling", message, fix, keys=["pool_first", "eltwise"])

    def explain(self, site: Site, described: Expression, modelled: Expression) -> Iterator[Difference]:
        """`described` is what the layer at `site` reads, and `modelled` is what it should read."""
        if described.key == modelled.key:
            return
        has_same_sources = described.sources == modelled.sources
        order = self._pooling_order(site, described, modelled) if has_same_sources else None
        # A step that only one side has is the difference only if the sources are right.
        sides_needed = 1 if has_same_sources else 2
        sides_pooling = sum(_pooling(side) is not None for side in (described, modelled))
        sides_cropping = sum(_cropping(side) is not None for side in (described, modelled))
        if order:
            yield order
        elif _is_merge(described) and _is_merge(modelled):
            yield from self._compare_merges(self._site_of_last_step(site, described), described, modelled)
        elif sides_pooling >= sides_needed:
            yield from self._compare_pooling(site, described, modelled)
        elif sides_cropping >= sides_needed:
            yield from self._compare_cropping(site, described, modelled)
        else:
            yield self._wrong_inputs(site, described, modelled)
