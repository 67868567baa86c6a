"""An int64 tensor of an ONNX graph, on which NumPy's operators and ufuncs add nodes."""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from bittrue.exporter.onnx.builder import Builder

_PLAIN = {np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.remainder: "Mod"}


class Symbol(NDArrayOperatorsMixin):
    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    def node(self, op_type: str, *operands: Any, **attributes: Any) -> "Symbol":
        names = (x.name if isinstance(x, Symbol) else self.builder.constant(x, np.int64) for x in operands)
        return Symbol(self.builder, self.builder.node(op_type, *names, **attributes))

    def _power(self, count: Any) -> Any:
        return (
            self.node("Gather", 2 ** np.arange(62), count)
            if isinstance(count, Symbol)
            else 2 ** np.asarray(count, np.int64)
        )

    def __array_ufunc__(self, ufunc: Any, method: str, a: Any, b: Any) -> Any:
        if ufunc in _PLAIN:
            return self.node(_PLAIN[ufunc], a, b)
        if ufunc is np.left_shift:
            return a * self._power(b)
        if ufunc is np.right_shift:  # Div truncates
            return self.node("Div", a - a % (power := self._power(b)), power)
        is_less = self.node("Less", a, b)
        choices = {np.minimum: (a, b), np.maximum: (b, a), np.less: (1, 0), np.greater_equal: (0, 1)}
        return self.node("Where", is_less, *choices[ufunc])
