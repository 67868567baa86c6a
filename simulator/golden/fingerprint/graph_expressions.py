"""The glue of a graph, as an expression for each tensor, such as `clamp(<conv1>, min=0)`.

An expression starts from inputs and layers. Golden sets store these texts, so they are fixed for a format version.
"""

import numpy as np

from bittrue.files import sizes_text
from bittrue.graph import interpreter, ops
from bittrue.graph.graph import Graph, Node
from bittrue.simulator.golden.fingerprint.arrangement import Origin, Sources, shortened


class GraphExpressions:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources = Sources(batch=1)
        self._origins: dict[str, Origin] = {name: f"<{name}>" for name in graph.inputs}
        for node in graph.nodes:
            self._origins[node.name] = f"<{node.name}>" if node.layer else self._of_glue(node)

    def text(self, tensor: str) -> str:
        return shortened(self._sources.text(self._origins[tensor]))

    def outputs(self) -> list[str]:
        return [self.text(output.tensor) for output in self._graph.outputs]

    def _moved(self, node: Node) -> Origin:
        """Move each value's label as the node moves the value."""
        labels = [self._sources.labels(self._origins[x], (1, *self._graph.values[x].shape)) for x in node.inputs]
        moved = interpreter.evaluate(node.op, *(x.imag.astype(np.int64) for x in labels))
        return np.asarray(moved * 1j, np.complex128)

    def _clamped(self, node: Node, op: ops.Clamp) -> Origin:
        """A limit that no value reaches is left out."""
        operand = self._graph.operand(node)
        limits = []
        if op.low > operand.low:
            limits.append(f"min={op.low}")
        if op.high < operand.high:
            limits.append(f"max={op.high}")
        if not limits:
            return self._origins[node.inputs[0]]
        return f"clamp({self.text(node.inputs[0])}, {', '.join(limits)})"

    def _of_glue(self, node: Node) -> Origin:
        op = node.op
        if isinstance(op, ops.MOVES):
            return self._moved(node)
        if isinstance(op, ops.Clamp):
            return self._clamped(node, op)
        operand = self.text(node.inputs[0])
        if isinstance(op, ops.Pool) and op.kind == "max":
            window, stride, dilation = map(sizes_text, op.sizes)
            return f"max_pool({operand}, {window}, stride={stride}, dilation={dilation})"
        if isinstance(op, ops.Rescale) and op.is_left_shift:
            return f"mul({operand}, {2**op.left_shift})"
        raise NotImplementedError(f"a golden set has no text for {type(op).__name__} between layers")
