"""Merging a formula in one tensor into a single `Function`, such as a GELU that an exporter has written out.

One table rounds once, where each operator of the formula would round its own result.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Activation, Affine, Node
from bittrue.conversion.tflite_micro.functions.nodes import Function
from bittrue.conversion.tflite_micro.nodes import Clamp
from bittrue.files import UnsupportedError
from bittrue.graph.graph import upstream

_CLAMPS = (Activation, Clamp)
# A formula with no more operators than SiLU stays as it is, since those need less memory than a table's indices.
_MOST_OPERATORS_KEPT = 2


def _variables(graph: FloatGraph) -> dict[Node, Node]:
    """For each node that is a pointwise function of one other node, the earliest such node."""
    variables: dict[Node, Node] = {}
    for node in graph.nodes:
        sources = {variables.get(operand, operand) for operand in node.inputs}
        if not node.is_pointwise or len(sources) != 1:
            continue
        (source,) = sources
        # A clamp is left to the layer ahead of it, whose steps then cover only what the clamp lets through.
        is_fused = type(node) in _CLAMPS and graph.only_reader(source) is node
        if not is_fused:
            variables[node] = source
    return variables


def _needs_table(formula: Sequence[Node]) -> bool:
    operators = [node for node in formula if type(node) not in (Affine, *_CLAMPS)]
    return len(operators) > _MOST_OPERATORS_KEPT or any(isinstance(node, Function) for node in formula)


def _detached(node: Node) -> Node:
    """A copy that is no part of the graph, and takes operands of any shape."""
    if isinstance(node, Affine):
        return replace(node, inputs=[], gain=node.gain.flatten()[0].clone(), offset=node.offset.flatten()[0].clone())
    return replace(node, inputs=[])


def _composed(variable: Node, formula: Sequence[Node]) -> Callable[[Tensor], Tensor]:
    """The formula's last result as a function of the variable."""
    positions = {node: position for position, node in enumerate((variable, *formula))}
    steps = [(_detached(node), [positions[operand] for operand in node.inputs]) for node in formula]

    def evaluate(values: Tensor) -> Tensor:
        results = [values]
        for node, operands in steps:
            results.append(node.compute(*(results[position] for position in operands)))
        return results[-1]

    return evaluate


def merge_functions(graph: FloatGraph) -> None:
    variables = _variables(graph)
    merged: dict[Node, Function] = {}
    for last, variable in variables.items():
        if all(reader in variables and variables[reader] is variable for reader in graph.readers(last)):
            continue
        members = [node for node in variables if variables[node] is variable]
        formula = upstream(members, [last], name=lambda node: node, reads=lambda node: node.inputs)
        if _needs_table(formula):
            named = next((node for node in formula if isinstance(node, Function)), last)
            evaluate = _composed(variable, formula)
            merged[last] = Function(
                name=named.name, origin=named.origin, inputs=[variable], shape=last.shape, evaluate=evaluate
            )

    for last, function in merged.items():
        graph.nodes.insert(graph.nodes.index(last), function)
    for last, function in merged.items():
        graph.redirect(last, function)
    graph.drop_unused()
    for node in graph.nodes:
        if isinstance(node, Function) and len(node.inputs) > 1:
            raise UnsupportedError(
                f"{node.origin}: its operands are not functions of one tensor, so no table holds its results. "
                "Write it with products, sums, maximum and minimum."
            )
