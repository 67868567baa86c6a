"""A standard int8 file, run in place of a model on a TFLite runtime: LiteRT on the desktop, or tflite-micro.

The outputs come from the file as it is. XNNPACK shows nothing but outputs, and tflite-micro reuses the memory of all
other tensors, so the layers come from a copy of the file whose outputs are all of its layers.
"""

import functools

import numpy as np

from bittrue.files import BittrueError, place, reading
from bittrue.files.tflite import schema
from bittrue.files.tflite.metadata import CONVERSION_ENTRY
from bittrue.files.tflite.model import IDENTIFIER, Network, Tensor
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Array, Batch, Shape, without_batch_axis
from bittrue.graph import serialize
from bittrue.graph.model import Interface, Model, Run
from bittrue.graph.port_quantization import PortQuantization
from bittrue.importer.tflite import float_tail, naming
from bittrue.importer.tflite.reading import to_graph
from bittrue.simulator.engines.file_runner import DeclaredInput, FileRunner
from bittrue.simulator.engines.litert import micro_package
from bittrue.simulator.engines.litert.isolated_session import IsolatedSession
from bittrue.simulator.engines.litert.session import MICRO
from bittrue.targets.tflite_micro.target import MicroBuild

_MEMORY_PLAN = b"OfflineMemoryAllocation"
_WITH_STATE = ("READ_VARIABLE", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")


def _with_outputs(content: bytes, tensor_numbers: list[int]) -> bytes:
    """A copy of the file that has these tensors as its outputs."""
    import flatbuffers  # it comes with LiteRT

    model = schema.generated().ModelT.InitFromPackedBuf(content)
    for buffer in model.buffers:
        if buffer.offset > 1:  # its data lies behind the flatbuffer, and packing would lose it
            buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
            buffer.offset = 0
    model.subgraphs[0].outputs = tensor_numbers
    model.signatureDefs = None
    # A stored memory plan lets tensors share bytes, which outputs must not.
    model.metadata = [entry for entry in model.metadata or () if entry.name != _MEMORY_PLAN]
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


def _shared_layers(network: Network, interface: Interface) -> dict[str, Tensor]:
    """The results of the file's operators that the model also has, under the same name and in the same shape."""
    layers = {}
    for index, operator in zip(naming.operator_indices(network), network.operators):
        for name, tensor in zip(naming.layer_names(index, operator), operator.outputs):
            if interface.layer_shapes.get(name) == without_batch_axis(tensor.shape):
                layers[name] = tensor
    return layers


def _as_batch_of_one(values: Array, shape_in_file: Shape) -> Array:
    return values.reshape(1, *without_batch_axis(shape_in_file))


class StandardFile(FileRunner):
    """It computes one input at a time."""

    def __init__(self, content: bytes, name: str, interface: Interface, kernels: str = "XNNPACK") -> None:
        self.name = name
        self.content = content
        self._kernels = kernels
        self._interface = interface
        if kernels == MICRO:
            self.runtime = MICRO
        else:
            self.runtime = "LiteRT"
            self.hazards = ("These are the desktop's kernels (XNNPACK), which round differently.",)
        with reading(name, "a TFLite model"), place(name):
            network = read_network(content)
        self.has_state = any(operator.kind in _WITH_STATE for operator in network.operators)
        self._shapes_in_file = [tensor.shape for tensor in network.inputs]
        self._port_quantization = PortQuantization.of_tflite(network)
        self.is_converted = CONVERSION_ENTRY in network.metadata  # whether `convert` wrote it
        declared = [DeclaredInput(tensor.dtype, (1, *without_batch_axis(tensor.shape))) for tensor in network.inputs]
        self.adopt_inputs(declared, interface)
        self.layers = _shared_layers(network, interface)

    def port_quantization(self) -> PortQuantization:
        return self._port_quantization

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the installed tflite-micro package cannot judge this file, or None if it can."""
        if self._kernels != MICRO:
            return None
        model = self._interface
        assert isinstance(model, Model) and isinstance(model.target, MicroBuild)
        version = micro_package.installed_version()
        installed = None if version is None else micro_package.build_of(version)
        if installed is not None and self._is_judged_by(installed, model):
            return None
        suitable = (
            build for build in (model.target, *micro_package.PACKAGED_BUILDS) if self._is_judged_by(build, model)
        )
        wanted = next(suitable, None)
        if wanted is None:
            return (
                f"no version of the package computes this file as the device {model.target.name} does. To check that "
                "build, run it, and give its results to --against."
            )
        if version is None:
            cause = "the package is not installed."
        elif installed is None:
            cause = f"the arithmetic of the installed package, version {version}, is not known."
        else:
            cause = (
                f"the installed package computes as the device {installed.name}, which differs for this file. "
                f"Add --device {installed.name} to compare that."
            )
        command = micro_package.install_command(wanted)
        return f"{cause} Get one that computes this file as {model.target.name} does with: {command}"

    def _is_judged_by(self, build: MicroBuild, model: Model) -> bool:
        """Whether a package of this build exists, and computes every layer as the model's device does."""
        if build not in micro_package.PACKAGED_BUILDS:
            return False
        if build == model.target:
            return True
        try:
            network = float_tail.without_tail(read_network(self.content))
            return not serialize.differing_layers(model.graph, to_graph(network, build))
        except BittrueError:  # that build cannot hold one of the multipliers
            return False

    @functools.cached_property
    def _output_session(self) -> IsolatedSession:
        return IsolatedSession(self.content, threads=1, kernels=self._kernels)

    @functools.cached_property
    def _layer_session(self) -> IsolatedSession:
        exposed = _with_outputs(self.content, [tensor.number for tensor in self.layers.values()])
        return IsolatedSession(exposed, threads=1, kernels=self._kernels)

    def compute(self, batch: Batch, layers: bool) -> Run:
        feed = [np.ascontiguousarray(values).reshape(shape) for values, shape in zip(batch, self._shapes_in_file)]
        afresh = self.has_state and not self.carries_state
        outputs = [_as_batch_of_one(values, values.shape) for values in self._output_session.run(feed, afresh=afresh)]
        layer_results = {}
        if layers and self.layers:
            for (name, tensor), values in zip(self.layers.items(), self._layer_session.run(feed, afresh=afresh)):
                layer_results[name] = _as_batch_of_one(values, tensor.shape)
        return Run(outputs, layer_results)
