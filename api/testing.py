"""Assertions for users' tests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from bittrue._compare import compare
from bittrue.files import PathLike
from bittrue.files.onnx_reading import read_onnx
from bittrue.simulator.loading.objects import AnyModel
from bittrue.simulator.node_expectations import NodeExpectations

__all__ = ["assert_bit_exact", "assert_nodes"]


def assert_bit_exact(
    model: "AnyModel | PathLike", example: Any = None, against: PathLike | None = None, *, inputs: Any = None
) -> None:
    """Fail, naming the first layer that differs, unless `bittrue.compare` finds every value equal."""
    __tracebackhide__ = True
    result = compare(model, example, against, inputs=inputs)
    if not result:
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
    if not isinstance(model, onnx.ModelProto):
        model = read_onnx(model)
    failure = NodeExpectations(present, absent, counts or {}, order).failure(model)
    if failure:
        raise AssertionError(failure)
