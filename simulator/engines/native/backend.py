"""A graph as one program, or as several with the interpreter's rules between them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bittrue.files.values import Array, Arrays
from bittrue.graph import interpreter
from bittrue.graph.graph import DOUBLE_ROUNDING, HALF_UP, Graph, Node, Output
from bittrue.graph.ops import Value
from bittrue.simulator.engines.alignment import Preferences, align
from bittrue.simulator.engines.graph_engine import output_dtypes
from bittrue.simulator.engines.native import moving, paths
from bittrue.simulator.engines.native.lowering import RULES
from bittrue.simulator.engines.native.program import Lacking, Program
from bittrue.simulator.engines.native.tensors import Tensors, is_byte

# Small networks take several inputs through each layer at once, so that they read the weights once for them all.
_GROUP_VALUES, _LARGEST_GROUP = 2**17, 24


class _Part(NamedTuple):
    program: Program
    reads: Sequence[str]
    writes: Sequence[str]


def _dtype(value: Value) -> np.dtype:
    return np.dtype(value.dtype or (np.int8 if value.is_byte else np.int32))


class NativeBackend:
    def __init__(self, graph: Graph, threads: int) -> None:
        graph.require_supported("the native engine", interpreter.OPERATIONS, (HALF_UP, DOUBLE_ROUNDING))
        if not graph.target.is_standard:
            graph = align(graph, Preferences(1, 1, pair_channels=False))  # which leaves out the unused channels
        self._graph, self._threads, self._path = graph, threads, paths.chosen()
        self._types = [(_dtype(x), np.dtype(np.float32)) for x in graph.inputs.values()]
        self.parts: list[_Part | Node] = []
        self._whole: Program | None = None
        self._divide(graph.needed_for(output.tensor for output in graph.outputs))

    def _divide(self, nodes: Sequence[Node]) -> None:
        graph, margins = self._graph, moving.wanted_margins(nodes, self._graph.values)
        largest = max(math.prod(value.shape) for value in graph.values.values())
        group = min(max(_GROUP_VALUES // largest, 1), _LARGEST_GROUP)
        last_use = {name: index for index, node in enumerate(nodes) for name in node.inputs}
        last_use |= {output.tensor: len(nodes) for output in graph.outputs}

        def end_part(build: Tensors, index: int) -> None:
            if writes := [x for x in build.views if x not in build.reads and last_use.get(x, -1) >= index]:
                for port, name in enumerate(writes, len(build.reads)):
                    build.store(Output(name), port)
                self.parts.append(_Part(build.finish(), build.reads, writes))

        build = Tensors(self._path, group, graph.values, margins)
        for name in (name for name, value in graph.inputs.items() if is_byte(value) and value.shape):
            build.view(name)  # even an unused input is checked
        for index, node in enumerate(nodes):
            try:
                if type(node.op) not in RULES or not all(graph.values[x].shape for x in (node.name, *node.inputs)):
                    raise Lacking
                build.views[node.name] = RULES[type(node.op)](build, node, node.op)
            except Lacking:
                end_part(build, index)
                self.parts.append(node)
                build = Tensors(self._path, group, graph.values, margins)
        if self.parts or build.reads != list(graph.inputs) or any(x.tensor not in build.views for x in graph.outputs):
            return end_part(build, len(nodes))
        for port, output in enumerate(graph.outputs, len(build.reads)):
            build.store(output, port)
        self._whole = build.finish()

    def into(self, inputs: Sequence[Array], outputs: Arrays) -> bool:
        """A whole batch with no copy made, if its arrays allow that and its values prove valid."""
        for x, types in zip(inputs, self._types):
            if x.dtype not in types or not (flags := x.flags).c_contiguous or not flags.aligned:
                return False
        return bool(self._whole and self._whole.run((*inputs, *outputs), len(inputs[0]), self._threads))

    def __call__(self, batch: Sequence[Array]) -> Arrays:
        graph, count = self._graph, len(batch[0])
        tensors = dict(zip(graph.inputs, batch))

        def computed(program: Program, reads: Sequence[str], results: Sequence[Array]) -> Arrays:
            operands = (np.require(tensors[name], _dtype(graph.values[name]), ["C", "A"]) for name in reads)
            is_valid = program.run((*operands, *results), count, self._threads)
            assert is_valid
            return list(results)

        if self._whole:
            shapes = (graph.values[x.tensor].shape for x in graph.outputs)
            results = [np.empty((count, *shape), dtype) for shape, dtype in zip(shapes, output_dtypes(graph))]
            return computed(self._whole, list(graph.inputs), results)
        for part in self.parts:
            if isinstance(part, Node):
                operands = (interpreter.widened(graph, name, tensors[name]) for name in part.inputs)
                tensors[part.name] = interpreter.evaluate(part.op, *operands)
            else:
                results = [np.empty((count, *y.shape), _dtype(y)) for y in map(graph.values.__getitem__, part.writes)]
                tensors.update(zip(part.writes, computed(part.program, part.reads, results)))
        return [tensors[x.tensor] * 2.0**x.exponent if x.exponent else tensors[x.tensor] for x in graph.outputs]
