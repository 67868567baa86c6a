"""The bytes of a standard int8 file as a model: choose the build of tflite-micro, and read the graph for that build."""

from bittrue.files import InputError, PathLike, in_words, place, reading
from bittrue.files.tflite.metadata import CHIP_EXPORT_ENTRY, DEVICE_ENTRY
from bittrue.files.tflite.model import Network
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import without_batch_axis
from bittrue.graph.model import Model
from bittrue.importer.tflite import float_tail
from bittrue.importer.tflite.reading import to_graph
from bittrue.targets.finding import find_target
from bittrue.targets.tflite_micro.target import BUILDS, TFLITE_MICRO, MicroBuild


def _choose_build(network: Network, device: str | int | None) -> MicroBuild:
    """The device that is asked for, or else the one that the file was converted for, or the default."""
    if device is None and DEVICE_ENTRY in network.metadata:
        device = network.metadata[DEVICE_ENTRY].tobytes().decode()
    if device is None:
        return TFLITE_MICRO
    target = find_target(device)
    if not isinstance(target, MicroBuild):
        raise InputError(
            f"is a standard int8 file, which the {target.name} does not run. Leave the device out, or name "
            f"{in_words(list(BUILDS))}."
        )
    return target


def read_standard_int8(content: bytes, path: PathLike, device: str | int | None = None) -> Model | None:
    """None for a TFLite file that bittrue exported for a chip. `path` only names the file in errors."""
    with reading(path, "a TFLite model"), place(path):
        network = read_network(content)
        if CHIP_EXPORT_ENTRY in network.metadata:
            return None
        build = _choose_build(network, device)
        ahead_of_tail = float_tail.without_tail(network)
        graph = to_graph(ahead_of_tail, build)
        if ahead_of_tail is network:
            return Model.of(graph, build)
        from bittrue.importer.tflite.onnx_tail import tail_of  # this needs onnx

        tail = tail_of(network, graph)
        output_shapes = tuple(without_batch_axis(tensor.shape) for tensor in network.outputs)
        return Model.of(graph, build, tail=tail, output_shapes=output_shapes)
