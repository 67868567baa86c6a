"""Assertions for users' tests."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from bittrue._compare import compare
from bittrue.files import InputError, PathLike, suggest
from bittrue.files.onnx_reading import read_onnx
from bittrue.simulator.loading.objects import AnyModel

__all__ = ["assert_bit_exact", "assert_nodes"]


def assert_bit_exact(model: AnyModel, example: Any, against: PathLike | None = None, *, inputs: Any = None) -> None:
    """Fail, naming the first layer that differs, unless `bittrue.compare` finds every value equal."""
    __tracebackhide__ = True
    if not (result := compare(model, example, against, inputs=inputs)):
        raise AssertionError(str(result))


def assert_nodes(
    model: onnx.ModelProto | PathLike,
    *,
    present: Iterable[str] = (),
    absent: Iterable[str] = (),
    counts: Mapping[str, int] | None = None,
    order: Sequence[str] = (),
) -> None:
    """Fail unless an ONNX graph has these operators, lacks those, has so many of each, and has these in this order.

    Other nodes may stand between those of `order`.
    """
    __tracebackhide__ = True
    kinds = [node.op_type for node in (model if isinstance(model, onnx.ModelProto) else read_onnx(model)).graph.node]
    present, absent, order = ([names] if isinstance(names, str) else list(names) for names in (present, absent, order))
    named, found = [*present, *absent, *(counts or {}), *order], Counter(kinds)
    if not named:
        raise InputError("assert_nodes has nothing to assert. Give present, absent, counts or order.")
    known = {schema.name for schema in onnx.defs.get_all_schemas()} | found.keys()
    for name in named:
        if name not in known:  # a misspelt operator would always be absent
            raise InputError(f"'{name}' is no ONNX operator. {suggest(name, sorted(known))}")
    problems = [f"has no {name}" for name in present if not found[name]]
    problems += [f"has {found[name]} {name}, where none is expected" for name in absent if found[name]]
    problems += [
        f"has {found[name]} {name}, not {count}" for name, count in (counts or {}).items() if found[name] != count
    ]
    remaining = iter(kinds)
    if missing := next((index + 1 for index, name in enumerate(order) if name not in remaining), None):
        problems.append(f"has no {order[missing - 1]} after {', '.join(order[: missing - 1]) or 'its start'}")
    if problems:
        raise AssertionError(f"the graph {'; '.join(problems)}. Its nodes: {' '.join(kinds)}")
