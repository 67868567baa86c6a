"""Gathers the departures of each layer on both families of CPU, and says where each applies."""

from collections.abc import Iterator
from typing import get_args

from bittrue.files import reading
from bittrue.graph.graph import Layer
from bittrue.importer.onnx.quantized.reading import QuantizedFile
from bittrue.simulator.builds.hazard import Hazard
from bittrue.simulator.builds.onnx_runtime import merged_pairs, products, rounding
from bittrue.simulator.builds.onnx_runtime.placed_layer import Departure, PlacedLayer
from bittrue.simulator.engines.onnxruntime.optimized import Family, OptimizedGraph
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile

X86_AVX2 = "x86-avx2"  # without VNNI
ARM64 = "arm64"
ANY_CPU = "onnxruntime"  # the device's own kind of CPU is among them
REMEDY = "Ship the file that bittrue export --mode integer writes. It gives the same bits on every CPU."

_RULES = (
    products.float_sums,
    products.overflows,
    rounding.elementwise,
    rounding.signed_averages,
    rounding.hard_sigmoids,
    merged_pairs.removed_requantizations,
)
_AT_A_BRANCH = "on x86, where it fuses no layer next to a branch of int8 activations"
_NOT_FUSED = (
    "as it cannot fuse the layer. A ReLU whose zero point is not the lowest, weights of 4 bits, a bias of another "
    "scale, mixed types, a float result with a second reader and weights that are listed as inputs all prevent that"
)


def _departures(placed: PlacedLayer) -> list[Departure]:
    return list(dict.fromkeys(departure for rule in _RULES for departure in rule(placed)))


def _with_reason(departure: Departure, is_on_both: bool) -> str:
    """For a departure on x86."""
    if departure.cause != products.IN_FLOAT:
        return departure.cause
    return f"{departure.cause}, {_NOT_FUSED}" if is_on_both else f"{departure.cause} {_AT_A_BRANCH}"


def _places_and_causes(
    layer: Layer, read: QuantizedFile, graphs: dict[Family, OptimizedGraph]
) -> Iterator[tuple[str, str]]:
    on_x86, on_arm = (_departures(PlacedLayer(layer, read, family, graphs[family])) for family in ("x86", "arm64"))
    for departure in on_x86:
        yield X86_AVX2 if departure.needs_avx2 else ANY_CPU, _with_reason(departure, departure in on_arm)
    for departure in on_arm:
        if departure not in on_x86:
            yield ARM64, departure.cause
    doubt = read.layers[layer.name].doubt
    if doubt:
        yield ANY_CPU, doubt


def hazards_in_file(file: QuantizedOnnxFile) -> list[Hazard]:
    """In the order of the layers. They depend on the installed runtime's optimizer, but not on this machine's CPU."""
    read = file.read
    with reading(file.name, "an ONNX model"):
        graphs = {family: OptimizedGraph(read.file, family) for family in get_args(Family)}
    return [
        Hazard(layer.name, (where,), cause, REMEDY, is_simulated=False)
        for layer in read.model.graph.layers
        for where, cause in _places_and_causes(layer, read, graphs)
    ]
