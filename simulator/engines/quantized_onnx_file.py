"""Another tool's quantized ONNX file on ONNX Runtime, with its layers shown.

The outputs come from the unchanged file. Making a layer an output of that would change what the runtime fuses, so the
layers come from the graph that the runtime itself has made of the file, run with no further optimization. That run
must give the very same outputs, or its layers are not used.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from bittrue.files import reading
from bittrue.files.values import Array, Batch, split
from bittrue.graph.graph import Graph
from bittrue.graph.model import Interface, Model, Run, Runner
from bittrue.graph.port_quantization import PortQuantization
from bittrue.importer.onnx.quantized.reading import QuantizedFile, read_quantized
from bittrue.simulator.engines.onnxruntime import layer_tensors
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.onnxruntime.optimized import OptimizedGraph
from bittrue.simulator.engines.registry import open_engine

_INTEGER_PRODUCTS = ("MatMulIntegerToFloat", "MatMulNBits", "QGemm")


class _LayerSession(NamedTuple):
    session: Any
    tensors: dict[str, str]  # by the file's own name for each layer
    optimized: OptimizedGraph


class Case(NamedTuple):
    model: onnx.ModelProto
    inputs: list[Array]
    expected: Array


def _renamed(layers: dict[str, Array], names: dict[str, str]) -> dict[str, Array]:
    return {names[name]: values for name, values in layers.items() if name in names}


class _Renaming(Runner):
    def __init__(self, engine: Runner, names: dict[str, str]) -> None:
        self._engine = engine
        self._names = names

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        run = self._engine.run(inputs, layers)
        return Run(run.outputs, _renamed(run.layers, self._names))


def _layers_by_structure(graph: Graph) -> dict[int, list[str]]:
    """The layers by a hash of their kind and shape, and of the same for all that leads to them."""
    keys = {name: hash(name) for name in graph.inputs}
    layers = defaultdict(list)
    for layer in graph.layers:
        keys[layer.name] = hash((layer.kind, layer.value.shape, tuple(keys[name] for name in layer.inputs)))
        layers[keys[layer.name]].append(layer.name)
    return layers


def _paired_layers(own: Graph, other: Graph) -> dict[str, str]:
    """For layers of `own`, their names in `other`. Names count nodes, so they differ between two forms of a network."""
    other_layers = _layers_by_structure(other)
    pairs: dict[str, str] = {}
    for key, names in _layers_by_structure(own).items():
        other_names = other_layers.get(key, [])
        if names == other_names or len(names) == len(other_names) == 1:
            pairs.update(zip(names, other_names))
    return pairs


class QuantizedOnnxFile(OnnxFile):
    def __init__(self, file: onnx.ModelProto, name: str, interface: Interface, exact: Model, compared: Graph) -> None:
        """`exact` is what the importer makes of the file. The layers are named as in the `compared` graph."""
        super().__init__(file, name, interface)
        self.exact = exact
        self.compared = compared
        self.names = _paired_layers(exact.graph, compared)
        self.stops_before_tail = self.stops_before_tail and exact.tail is None
        self.hid_layers = False  # whether the run that shows layers has ever given other outputs

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key not in ("read", "_exact_engine")}

    @functools.cached_property
    def read(self) -> QuantizedFile:
        """It holds every weight as floats too, so a model keeps it only once it is needed."""
        return read_quantized(self.model, self.name, [self.exact.input_shapes])

    @property
    def tail_checksum(self) -> str:
        return self.exact.tail.checksum if self.exact.tail else ""

    def afresh(self, name: str) -> "QuantizedOnnxFile":
        """The same file under another name, with nothing noted of earlier runs."""
        return QuantizedOnnxFile(self.model, name, self.exact, self.exact, self.exact.graph)

    def port_quantization(self) -> PortQuantization:
        return PortQuantization.of_graph(self.exact.graph)

    @functools.cached_property
    def _exact_engine(self) -> Runner:
        return open_engine(self.exact)

    @functools.cached_property
    def _layer_session(self) -> _LayerSession:
        with reading(self.name, "an ONNX model"):
            optimized = OptimizedGraph(self.read.file, family=None)
            tensors = layer_tensors.find_layers(self.read, optimized)
            return _LayerSession(optimized.session(list(tensors.values()), self._threads), tensors, optimized)

    def integer_kernels_in_tail(self) -> list[str]:
        """The kinds of the runtime's nodes that give floats from products of integers, and belong to no layer."""
        optimized = self._layer_session.optimized
        in_layers = {index for layer in self.read.layers.values() for index in layer.nodes}
        kinds = Counter(optimized.kinds)
        kinds.subtract(node.op_type for origin, node in optimized.nodes_by_origin if origin in in_layers)
        return [kind for kind in _INTEGER_PRODUCTS if kinds[kind] > 0]

    def _run_session(self, session: Any, batch: Batch) -> dict[str, Array]:
        """Its results by name, with the inputs along the first axis.

        Unless the file fixes a larger batch, each input runs alone, as the importer has read the file. Its batch axis
        may then be squeezed away or moved.
        """
        names = [port.name for port in session.get_outputs()]
        if self._fixed_batch_size > 1:
            return dict(zip(names, session.run(None, self.feed(batch))))
        runs = [session.run(None, self.feed(one_input)) for one_input in split(batch, 1)]
        return {name: np.stack(rows) for name, rows in zip(names, zip(*runs))}

    def _own_layers(self, batch: Batch, outputs: dict[str, Array], exact: Run) -> dict[str, Array]:
        session, tensors, _ = self._layer_session
        found = self._run_session(session, batch)
        if any(found[name].tobytes() != output.tobytes() for name, output in outputs.items()):
            self.hid_layers = True
            return {}
        layers = {}
        for name, tensor in tensors.items():
            if found[tensor].size == exact.layers[name].size:
                layers[name] = layer_tensors.as_layer(found[tensor], exact.layers[name])
        return layers

    def compute(self, batch: Batch, layers: bool) -> Run:
        by_name = self._run_session(self._output_session, batch)
        ports = zip(self.model.graph.output, self.exact.output_shapes)
        outputs = [by_name[port.name].reshape(len(batch[0]), *shape) for port, shape in ports]
        if not layers:
            return Run(outputs)
        exact = self._exact_engine.run(batch, layers=True)
        return Run(outputs, _renamed(self._own_layers(batch, by_name, exact), self.names))

    def exactly(self) -> Runner:
        """The file as the device computes it, with its layers under the same names."""
        runner = _Renaming(self._exact_engine, self.names)
        runner.name = self.name
        runner.stops_before_tail = self.stops_before_tail
        return runner

    def layer_alone(self, name: str, one_input: Batch, expected: Array) -> Case:
        """The runtime's own nodes for a layer that it shows, with what they get for this input and should give."""
        session, tensors, optimized = self._layer_session
        rows = [0] * max(self._fixed_batch_size, 1)
        found = self.feed(tuple(values[rows] for values in one_input))
        found |= dict(zip((port.name for port in session.get_outputs()), session.run(None, found)))
        end = next(tensor for own, tensor in tensors.items() if self.names.get(own) == name)
        tensor = found.pop(end)
        with_inputs_first = tensor if len(rows) > 1 else tensor[None]
        result = layer_tensors.as_tensor(expected[rows], with_inputs_first).reshape(tensor.shape)
        model = optimized.cut(found, end, result)
        return Case(model, [found[port.name] for port in model.graph.input], result)
