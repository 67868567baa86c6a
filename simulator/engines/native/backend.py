"""A graph as one program for the kernels, or as several with the interpreter between them.

The interpreter takes any node for which `lowering.py` has no rule, or whose rule finds no kernel.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bittrue.files.values import Array, Arrays
from bittrue.graph import interpreter
from bittrue.graph.graph import Graph, Node, Output
from bittrue.graph.ops import Value
from bittrue.simulator.engines.alignment import Preferences, align
from bittrue.simulator.engines.graph_engine import Backend
from bittrue.simulator.engines.native import fusion, moving, paths
from bittrue.simulator.engines.native.lowering import GENERAL_RULES, RULES
from bittrue.simulator.engines.native.program import NoKernelError, Program
from bittrue.simulator.engines.native.tensors import TensorProgram

# Small networks take a group of inputs through each layer at once, so that they read the weights once for them all.
_VALUES_PER_GROUP = 2**17
_LARGEST_GROUP = 24
_LOADED_TYPES = ("int8", "uint8", "int16", "int32")
_WITHOUT_UNUSED_CHANNELS = Preferences(input_multiple=1, output_multiple=1, pair_channels=False)


class _Part(NamedTuple):
    """A program, and the tensors that it exchanges with the rest of the graph."""

    program: Program
    reads: Sequence[str]
    writes: Sequence[str]


def _accepted_dtypes(value: Value) -> tuple[np.dtype, ...]:
    """The kernels take an input in its own type, and bytes also as float32."""
    return (np.dtype(value.dtype), np.dtype(np.float32)) if value.is_byte else (np.dtype(value.dtype),)


class NativeBackend(Backend):
    def __init__(self, graph: Graph, threads: int) -> None:
        graph.require_supported("the native engine", interpreter.OPERATIONS)
        self._graph = align(graph, _WITHOUT_UNUSED_CHANNELS)
        self._threads = threads
        self._path = paths.chosen()
        self._input_dtypes = [_accepted_dtypes(value) for value in graph.inputs.values()]
        self._whole: Program | None = None  # if one program computes everything
        self.parts: list[_Part | Node] = []  # otherwise: programs, and the nodes that the interpreter computes
        needed = self._graph.needed_for(output.tensor for output in self._graph.outputs)
        self._lower(fusion.fuse(self._graph, needed))

    def _lower(self, nodes: Sequence[Node]) -> None:
        graph = self._graph
        margins = moving.wanted_margins(nodes, graph.values)
        largest = max(math.prod(value.shape) for value in graph.values.values())
        group = min(max(_VALUES_PER_GROUP // largest, 1), _LARGEST_GROUP)
        last_use = {tensor: index for index, node in enumerate(nodes) for tensor in node.inputs}
        last_use |= {output.tensor: len(nodes) for output in graph.outputs}

        def end_part(program: TensorProgram, next_index: int) -> None:
            """The program writes out what it has computed and later nodes still need."""
            computed = [tensor for tensor in program.views if tensor not in program.reads]
            writes = [tensor for tensor in computed if last_use.get(tensor, -1) >= next_index]
            for port, tensor in enumerate(writes, start=len(program.reads)):
                program.store(Output(tensor), port)
            if writes:
                self.parts.append(_Part(program.finish(), program.reads, writes))

        program = TensorProgram(self._path, group, graph.values, margins)
        for tensor, value in graph.inputs.items():
            if value.dtype in _LOADED_TYPES and value.shape:
                program.view(tensor)  # loading an input checks its values, so even an unused one is loaded
        for index, node in enumerate(nodes):
            if not self._try_to_lower(program, node):
                end_part(program, index)
                self.parts += node.parts if isinstance(node, fusion.FusedNode) else [node]
                program = TensorProgram(self._path, group, graph.values, margins)

        has_every_output = all(output.tensor in program.views for output in graph.outputs)
        if self.parts or program.reads != list(graph.inputs) or not has_every_output:
            end_part(program, len(nodes))
            return
        for port, output in enumerate(graph.outputs, start=len(program.reads)):
            program.store(output, port)
        self._whole = program.finish()

    def _try_to_lower(self, program: TensorProgram, node: Node) -> bool:
        has_scalars = any(not self._graph.values[tensor].shape for tensor in (node.name, *node.inputs))
        if has_scalars:
            return False
        for rules in (RULES, GENERAL_RULES):
            if type(node.op) in rules:
                with contextlib.suppress(NoKernelError):
                    program.views[node.name] = rules[type(node.op)](program, node, node.op)
                    return True
        return False

    def run_into(self, inputs: Sequence[Array], outputs: Arrays) -> bool:
        """Compute a whole batch into these arrays, with no copy. False if the inputs' types or values forbid that."""
        return self._run_whole(inputs, outputs, in_order=False)

    def run_in_order_into(self, inputs: Sequence[Array], outputs: Arrays) -> bool:
        return self._run_whole(inputs, outputs, in_order=True)

    def _run_whole(self, inputs: Sequence[Array], outputs: Arrays, in_order: bool) -> bool:
        for x, dtypes in zip(inputs, self._input_dtypes):
            flags = x.flags
            if x.dtype not in dtypes or not flags.c_contiguous or not flags.aligned:
                return False
        return bool(self._whole and self._whole.run((*inputs, *outputs), len(inputs[0]), self._threads, in_order))

    def _run_program(self, program: Program, reads: Sequence[str], tensors: dict[str, Array], results: Arrays) -> None:
        """A float input that is quantized twice is among `reads` twice."""
        ports = [np.require(tensors[name], self._graph.values[name].dtype, ["C", "A"]) for name in reads]
        is_valid = program.run((*ports, *results), len(results[0]), self._threads)
        assert is_valid  # the caller has checked the inputs

    def _empty(self, count: int, output: Output) -> Array:
        value = self._graph.values[output.tensor]
        return np.empty((count, *value.shape), output.dtype_in_file(value))

    def __call__(self, batch: Sequence[Array]) -> Arrays:
        graph, count = self._graph, len(batch[0])
        tensors = dict(zip(graph.inputs, batch))
        if self._whole:
            results = [self._empty(count, output) for output in graph.outputs]
            self._run_program(self._whole, list(graph.inputs), tensors, results)
            return results
        for part in self.parts:
            if isinstance(part, Node):
                operands = [interpreter.widened(graph, tensor, tensors[tensor]) for tensor in part.inputs]
                tensors[part.name] = interpreter.evaluate(part.op, *operands)
            else:
                results = [self._empty(count, Output(tensor)) for tensor in part.writes]
                self._run_program(part.program, part.reads, tensors, results)
                tensors.update(zip(part.writes, results))
        return [tensors[y.tensor] * 2.0**y.exponent if y.exponent else tensors[y.tensor] for y in graph.outputs]
