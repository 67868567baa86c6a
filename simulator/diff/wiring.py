"""Why two terms differ: in pooling, cropping, an element-wise step, or in what they are made from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from bittrue.files import listing
from bittrue.graph import ops
from bittrue.graph.graph import Graph, input_name
from bittrue.importer.description.lowering import Lowering
from bittrue.simulator.diff import differences
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.terms import Term, unordered


def _is_crop(term: Term) -> bool:
    op = term.op
    return isinstance(op, ops.Take) and op.axis == 1 and op.as_slice is not None and op.as_slice.step == 1


def _is_join(term: Term) -> bool:
    return isinstance(term.op, ops.Elementwise) or term.op == ops.Concat(0)


def _is_pool(term: Term) -> bool:
    return isinstance(term.op, ops.Pool)


def spelt(term: Term, depth: int = 3) -> str:
    """With the model's names."""
    if term.op is None or not depth:
        names = listing(sorted("the input" if x == input_name(0) else x for x in term.sources))
        return names if term.op is None else f"... {names}"
    kind = "pool" if _is_pool(term) else getattr(term.op, "kind", type(term.op).__name__.lower())
    return f"{kind}({listing(spelt(part, depth - 1) for part in term.parts)})"


@dataclass(frozen=True)
class Wiring:
    model: Graph
    lowered: Lowering
    labels: Mapping[int, str]  # the description's layer that puts out each term, by its key

    def _at(self, site: Site, term: Term) -> Site:
        """The layer that has the term's last step, which may be one without weights."""
        layer = self.lowered.origins[term.node]
        return site if layer is site.layer else Site(layer, None)

    def _inputs_for(self, term: Term) -> list[str] | None:
        """The layers that a description's layer has to read, to make this term of the model's."""
        if term.key in self.labels:
            return [self.labels[term.key]]
        if not (_is_join(term) or _is_pool(term) or _is_crop(term)):
            return None
        found = [self._inputs_for(part) if not _is_join(part) or not _is_join(term) else None for part in term.parts]
        return None if None in found else [label for labels in found for label in labels or ()]

    def _rewire(self, site: Site, ours: Term, theirs: Term) -> Difference:
        known = {key: label for key, label in self.labels.items() if label != site.layer.label}
        labels = replace(self, labels=known)._inputs_for(theirs)
        fix = "Make the model's steps with the description's layers, or change the model."
        if labels:
            joined = isinstance(theirs.op, ops.Elementwise) and len(labels) > 1
            step = f" and eltwise: {getattr(theirs.op, 'kind', '')}" if joined and not site.layer.eltwise else ""
            step = " and no eltwise" if site.layer.eltwise and theirs.op == ops.Concat(0) else step
            fix = f"Set in_sequences: [{', '.join(labels)}]{step}."
        copies = [self.lowered.origins[x] for part in (ours, *ours.parts) for x in part.copies]
        passed = {f"layer {x.label} on line {x.line_of('in_sequences')}": 0 for x in copies if x is not site.layer}
        through = f" (by way of {listing(passed)})" if passed else ""
        message = f"the description reads {spelt(ours)}{through}, and the model reads {spelt(theirs)}."
        return site.say("wiring", "in_sequences eltwise", message, fix)

    def _joins(self, site: Site, ours: Term, theirs: Term) -> Iterator[Difference]:
        a: Any = ours.op
        b: Any = theirs.op
        start, mine, other = unordered(b), list(ours.parts), list(theirs.parts)
        if start is not None:
            start = 0 if a != b else start
            mine[start:], other[start:] = (sorted(x[start:], key=lambda t: sorted(t.sources)) for x in (mine, other))
        if type(a) is type(b) and a != b:
            yield site.contrast("element-wise", "eltwise", a.kind, b.kind, f"Use {b.kind} in place of {a.kind}.")

        def is_astray(x: Term, y: Term) -> bool:
            """Whether this layer names the wrong operand. An earlier one with the right step may be to blame."""
            earlier = x.op and x.op == y.op and self._at(site, x).layer.index < site.layer.index
            return x.sources != y.sources and (not earlier or any(x.key == part.key for part in other))

        if type(a) is type(b) and len(mine) == len(other) and not any(map(is_astray, mine, other)):
            for x, y in zip(mine, other):
                yield from self.explain(site, x, y)
        else:
            yield self._rewire(site, ours, theirs)

    def _step(self, site: Site, ours: Term, theirs: Term, pooling: bool) -> Iterator[Difference]:
        """One of the two, at least, ends in pooling; or else in cropping."""
        mine, other = ((_is_pool if pooling else _is_crop)(term) for term in (ours, theirs))
        a: Any = ours.op if mine else None
        b: Any = theirs.op if other else None
        site = self._at(site, ours) if mine else site
        if a != b and pooling:
            yield differences.of_pooling(site, a, b)
        elif a != b:
            rows = self.model.operand(self.model.by_name[theirs.node]).shape[1] if other else 0
            yield differences.of_cropping(site, a, b, rows)
        yield from self.explain(site, ours.parts[0] if mine else ours, theirs.parts[0] if other else theirs)

    def explain(self, site: Site, ours: Term, theirs: Term) -> Iterator[Difference]:
        """`ours` is what the description's layer at `site` reads, and `theirs` what the model's does."""
        if ours.key == theirs.key:
            return
        alike = ours.sources == theirs.sources
        for late, early, first in ((ours, theirs, "true"), (theirs, ours, "false")):
            pools_first = isinstance(early.op, ops.Elementwise) and all(map(_is_pool, early.parts))
            if alike and pools_first and _is_pool(late) and late.parts[0].op == early.op:
                order = ("after", "before") if late is ours else ("before", "after")
                message = "the description pools {} the element-wise step, and the model {} it.".format(*order)
                yield self._at(site, ours).say("pooling", "pool_first eltwise", message, f"Set pool_first: {first}.")
                return
        if _is_join(ours) and _is_join(theirs):
            yield from self._joins(self._at(site, ours), ours, theirs)
        elif (_is_pool(ours) and _is_pool(theirs)) or (alike and (_is_pool(ours) or _is_pool(theirs))):
            yield from self._step(site, ours, theirs, pooling=True)
        elif (_is_crop(ours) and _is_crop(theirs)) or (alike and (_is_crop(ours) or _is_crop(theirs))):
            yield from self._step(site, ours, theirs, pooling=False)
        else:
            yield self._rewire(site, ours, theirs)
