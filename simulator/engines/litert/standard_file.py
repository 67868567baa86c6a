"""A standard int8 file on a TFLite runtime: the desktop's, or tflite-micro."""

import functools

import numpy as np

from bittrue.files import place, reading
from bittrue.files.tflite import schema
from bittrue.files.tflite.model import IDENTIFIER
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Batch
from bittrue.graph import serialize
from bittrue.graph.model import Interface, Model, Run
from bittrue.importer.tflite import naming
from bittrue.importer.tflite.layer_builder import without_batch_axis
from bittrue.importer.tflite.reading import to_graph
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.litert import micro_package
from bittrue.simulator.engines.litert.session import MICRO, IsolatedSession
from bittrue.targets.tflite_micro.target import MicroBuild

_MEMORY_PLAN = b"OfflineMemoryAllocation"


def _with_outputs(content: bytes, tensors: list[int]) -> bytes:
    """XNNPACK shows nothing but outputs, and tflite-micro reuses the memory of all else."""
    import flatbuffers  # it comes with LiteRT

    model, packer = schema.generated().ModelT.InitFromPackedBuf(content), flatbuffers.Builder(len(content))
    for buffer in (buffer for buffer in model.buffers if buffer.offset > 1):
        buffer.data, buffer.offset = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0
    model.subgraphs[0].outputs, model.signatureDefs = tensors, None
    # A stored memory plan lets tensors share bytes, which outputs must not.
    model.metadata = [entry for entry in model.metadata or () if entry.name != _MEMORY_PLAN]
    packer.Finish(model.Pack(packer), file_identifier=IDENTIFIER)
    return bytes(packer.Output())


class StandardFile(FileRunner):
    """Outputs come from the file as it is, and layers from a copy that puts them all out."""

    def __init__(self, content: bytes, name: str, interface: Interface, kernels: str = "XNNPACK") -> None:
        self.name, self.runtime = name, MICRO if kernels == MICRO else "LiteRT"
        self.content, self._kernels, self._interface = content, kernels, interface
        with reading(name, "a TFLite model"), place(name):
            network = read_network(content)
        self._shapes = [x.shape for x in network.inputs]
        self.accept([(x.dtype, (1, *without_batch_axis(x.shape))) for x in network.inputs], interface)
        operators = zip(naming.operator_indices(network), network.operators)
        found = [pair for index, op in operators for pair in zip(naming.layer_names(index, op), op.outputs)]
        self.layers = {key: x for key, x in found if interface.layer_shapes.get(key) == without_batch_axis(x.shape)}
        self.hazards = ("These are the desktop's kernels (XNNPACK), which round otherwise.",) * (kernels != MICRO)

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the installed tflite-micro package cannot judge this file, or None if it can."""
        if self._kernels != MICRO:
            return None
        assert isinstance(self._interface, Model) and isinstance(self._interface.target, MicroBuild)
        graph, wanted = self._interface.graph, self._interface.target
        remedy = f"Get one that computes as {wanted.name} with: {micro_package.install_command(wanted)}"
        version = micro_package.installed_version()
        if version is None:
            return f"the package is not installed. {remedy}"
        installed = micro_package.build_of(version)
        if installed is None:
            return f"the arithmetic of the installed package, version {version}, is not known. {remedy}"
        if installed != wanted and serialize.differing_layers(graph, to_graph(read_network(self.content), installed)):
            return (
                f"the installed package computes as the device {installed.name}, whose multipliers differ for this "
                f"file. Add --device {installed.name} to compare that. {remedy}"
            )
        return None

    @functools.cached_property
    def _whole(self) -> IsolatedSession:
        return IsolatedSession(self.content, 1, self._kernels)

    @functools.cached_property
    def _opened(self) -> IsolatedSession:
        return IsolatedSession(_with_outputs(self.content, [x.number for x in self.layers.values()]), 1, self._kernels)

    def compute(self, batch: Batch, layers: bool) -> Run:
        feed = [np.ascontiguousarray(x).reshape(shape) for x, shape in zip(batch, self._shapes)]
        outputs = [y.reshape(1, *without_batch_axis(y.shape)) for y in self._whole.run(feed)]
        stored = self._opened.run(feed) if layers and self.layers else []
        return Run(
            outputs,
            {name: y.reshape(1, *without_batch_axis(x.shape)) for (name, x), y in zip(self.layers.items(), stored)},
        )
