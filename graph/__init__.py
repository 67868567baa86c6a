"""Integer networks as plain data: operations, shapes and value ranges, and the models around them. No torch."""

from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import HALF_UP, Graph, Node, Output, Target, input_name, upstream
from bittrue.graph.model import Interface, Model, Run, Runner, Tail, join, require_runnable

__all__ = ["HALF_UP", "Graph", "GraphBuilder", "Node", "Output", "Target", "input_name", "upstream"]
__all__ += ["Interface", "Model", "Run", "Runner", "Tail", "join", "require_runnable"]
