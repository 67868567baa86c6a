"""`FloatGraph`: the nodes in order, with the means to edit them and to run them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from bittrue.conversion.float_graph.nodes import Input, Node
from bittrue.graph.graph import upstream
from bittrue.graph.target import Target
from bittrue.layers.capture.graph_module import Call


@dataclass(eq=False)
class FloatOutput:
    node: Node
    host: tuple[Call, ...] = ()  # the model's last calls, such as a softmax, if they are left to `decode` on the host


@dataclass
class FloatGraph:
    inputs: list[Input]
    nodes: list[Node]  # the inputs first, and each node after those that it reads
    target: Target
    outputs: list[FloatOutput] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)  # lines that tell the user how the model was changed
    given_weight_scales: dict[str, Tensor] = field(default_factory=dict)  # as they were read, by the layer's origin
    advice: list[str] = field(default_factory=list)  # changes to the model that would help, if the result does not fit

    def note(self, origin: str, text: str) -> None:
        """Add a line to `rewrites`, once."""
        line = f"{origin}: {text}"
        if line not in self.rewrites:
            self.rewrites.append(line)

    def advise(self, origin: str, text: str) -> None:
        """Add a sentence to `advice`, once."""
        sentence = f"{origin}: {text}."
        if sentence not in self.advice:
            self.advice.append(sentence)

    def readers(self, node: Node) -> list[Node | FloatOutput]:
        """What uses the node's result. A reader that uses it twice is listed twice."""
        nodes = [reader for reader in self.nodes for source in reader.inputs if source is node]
        outputs = [output for output in self.outputs if output.node is node]
        return [*nodes, *outputs]

    def only_reader(self, node: Node) -> Node | FloatOutput | None:
        """The reader of a result that is used exactly once, and None for any other result."""
        readers = self.readers(node)
        return readers[0] if len(readers) == 1 else None

    def redirect(self, old: Node, new: Node) -> None:
        """Make the readers of `old` read `new`. If `new` is one of them, it goes on reading `old`."""
        for reader in self.readers(old):
            if isinstance(reader, FloatOutput):
                reader.node = new
            elif reader is not new:
                reader.inputs = [new if source is old else source for source in reader.inputs]

    def bypass(self, node: Node) -> None:
        """Remove a node, and give its readers its first input."""
        self.redirect(node, node.inputs[0])
        self.nodes.remove(node)

    def insert_after(self, node: Node, new: Node) -> None:
        """Put `new`, which reads `node`, between that and its readers."""
        self.redirect(node, new)
        self.nodes.insert(self.nodes.index(node) + 1, new)

    def needed_for(self, wanted: Sequence[Node]) -> list[Node]:
        """These nodes and all that they depend on, in order."""
        return upstream(self.nodes, wanted, name=lambda node: node, reads=lambda node: node.inputs)

    def drop_unused(self) -> None:
        self.nodes = self.needed_for([*self.inputs, *(output.node for output in self.outputs)])

    def walk(
        self, batch: Sequence[Tensor], adjust: Callable[[Node, Tensor], Tensor] | None = None
    ) -> Iterator[tuple[Node, list[Tensor], Tensor]]:
        """Run the graph, and yield each node with its operands and its result. A result is freed after its last use.

        What `adjust` makes of each node's result takes its place.
        """
        last_reader = {source: node for node in self.nodes for source in node.inputs}
        given = dict(zip(self.inputs, batch))
        results: dict[Node, Tensor] = {}
        for node in self.nodes:
            operands = [given[node]] if isinstance(node, Input) else [results[source] for source in node.inputs]
            results[node] = node.compute(*operands)
            if adjust is not None:
                results[node] = adjust(node, results[node])
            yield node, operands, results[node]
            results = {kept: result for kept, result in results.items() if last_reader.get(kept, node) is not node}

    def run(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, ahead of the calls that are left to the host."""
        wanted = {output.node for output in self.outputs}
        results = {node: result for node, _, result in self.walk(batch) if node in wanted}
        return [results[output.node] for output in self.outputs]
