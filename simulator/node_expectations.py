"""What a user's test expects of the operators in an ONNX graph, and where a graph falls short of that."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx

from bittrue.files import InputError, suggest


def _as_list(names: Iterable[str]) -> list[str]:
    """One name may stand for a list of it."""
    return [names] if isinstance(names, str) else list(names)


class NodeExpectations:
    def __init__(
        self, present: Iterable[str], absent: Iterable[str], counts: Mapping[str, int], order: Sequence[str]
    ) -> None:
        self._present = _as_list(present)
        self._absent = _as_list(absent)
        self._counts = counts
        self._order = _as_list(order)

    def _require_known_names(self, operators: Sequence[str]) -> None:
        """A misspelt operator would always be absent, and so pass."""
        named = [*self._present, *self._absent, *self._counts, *self._order]
        if not named:
            raise InputError("assert_nodes has nothing to assert. Give present, absent, counts or order.")
        known = {schema.name for schema in onnx.defs.get_all_schemas()} | set(operators)
        for name in named:
            if name not in known:
                raise InputError(f"'{name}' is no ONNX operator. {suggest(name, sorted(known))}")

    def _count_problems(self, operators: Sequence[str]) -> Iterator[str]:
        found = Counter(operators)
        for name in self._present:
            if not found[name]:
                yield f"has no {name}"
        for name in self._absent:
            if found[name]:
                yield f"has {found[name]} {name}, where none is expected"
        for name, count in self._counts.items():
            if found[name] != count:
                yield f"has {found[name]} {name}, not {count}"

    def _order_problems(self, operators: Sequence[str]) -> Iterator[str]:
        position = 0
        for index, name in enumerate(self._order):
            if name not in operators[position:]:
                earlier = ", ".join(self._order[:index]) or "its start"
                yield f"has no {name} after {earlier}"
                return
            position = operators.index(name, position) + 1

    def failure(self, model: onnx.ModelProto) -> str | None:
        """A message with all that is not as expected, or None."""
        operators = [node.op_type for node in model.graph.node]
        self._require_known_names(operators)
        problems = [*self._count_problems(operators), *self._order_problems(operators)]
        if not problems:
            return None
        return f"the graph {'; '.join(problems)}. Its nodes: {' '.join(operators)}"
