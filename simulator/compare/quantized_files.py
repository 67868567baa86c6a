"""What a comparison says of a quantized ONNX file that ONNX Runtime has run here: above all, why it differs."""

import platform

import onnxruntime

from bittrue.files import listing
from bittrue.graph import ops, serialize
from bittrue.graph.graph import Graph
from bittrue.simulator.builds.hazard import Hazard
from bittrue.simulator.builds.onnx_runtime.hazards import ANY_CPU, ARM64, REMEDY, X86_AVX2, hazards_in_file
from bittrue.simulator.compare.results import Check, TensorResult
from bittrue.simulator.engines.onnxruntime.cpu import saturating_here
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile

_HIDDEN_LAYERS = "Some of its layers are not shown: the runtime's optimized graph gave other outputs than the file."
_TAIL_REMEDY = "Quantize the last layer's result too, or ship what bittrue export --mode full writes."


def places_here() -> set[str]:
    """The values of a hazard's `where` that apply to this CPU."""
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return {ANY_CPU, ARM64}
    if machine in ("x86_64", "amd64") and saturating_here() != "none":
        return {ANY_CPU, X86_AVX2}
    return {ANY_CPU}


def _unseen_before(file: QuantizedOnnxFile, tensor: str, seen: set[str]) -> set[str]:
    """The layer or output itself, and the layers that lead to it from the last ones that were compared."""
    graph = file.exact.graph
    operands = {layer.name: layer.inputs for layer in graph.layers}
    for index in range(len(file.exact.output_shapes)):
        operands[f"output{index}"] = list(file.exact.tail.reads) if file.exact.tail else [graph.outputs[index].tensor]
    found = set()
    pending = [tensor]
    while pending:
        name = pending.pop()
        found.add(name)
        pending += [operand for operand in operands.get(name, ()) if operand not in seen | found]
    return found


def _seen_layers(check: Check, file: QuantizedOnnxFile) -> set[str]:
    """Those that were compared for every input, by the file's own names."""
    if file.hid_layers:
        return set()
    compared = {tensor.name for tensor in check.tensors if tensor.kind == "layer"}
    return {own for own, name in file.names.items() if name in compared}


def _fitting_hazards(check: Check, file: QuantizedOnnxFile, tensor: str) -> list[Hazard]:
    suspects = _unseen_before(file, tensor, _seen_layers(check, file))
    here = places_here()
    return [hazard for hazard in hazards_in_file(file) if hazard.layer in suspects and here & set(hazard.where)]


def _why_it_differs(check: Check, file: QuantizedOnnxFile, first: TensorResult) -> list[str]:
    own_names = {name: own for own, name in file.names.items()}
    tensor = own_names[first.name] if first.kind == "layer" else first.name
    hazards = _fitting_hazards(check, file, tensor)
    if not hazards:
        return [
            f"Nothing known explains it: {first.name} has no hazard on this CPU ({platform.machine()}, ONNX Runtime "
            f"{onnxruntime.__version__}). Please report this. {REMEDY}"
        ]
    causes = [f"  {hazard.layer} on {listing(hazard.where)}: {hazard.cause}." for hazard in hazards]
    return ["A hazard fits this CPU:", *causes, REMEDY]


def _require_seen_tail_start(check: Check, file: QuantizedOnnxFile) -> None:
    """The tail's floats may differ in their last bits, which excuses nothing in a layer that could not be seen."""
    if file.exact.tail is None or not check.differing_floats:
        return
    unseen = _unseen_before(file, "output0", _seen_layers(check, file))
    layers = file.exact.graph.layers
    computing = [layer.name for layer in layers if layer.name in unseen and file.read.layers[layer.name].nodes]
    hidden = [name for name in computing if file.exact.graph.definitions[name].kind != "DequantizeLinear"]
    if hidden:
        check.unchecked.append(
            f"The runtime does not show {listing(hidden)}, and the floats of the tail after that differ. {_TAIL_REMEDY}"
        )
    elif kernels := file.integer_kernels_in_tail():
        check.unchecked.append(
            f"The runtime computes a product of the tail in integers, as {listing(kernels)}, which can change more "
            f"than its last bits, and the floats of the tail differ. {_TAIL_REMEDY}"
        )


def _layers_with_other_parameters(file: QuantizedOnnxFile) -> list[str]:
    """Only where both have the same kinds of operation. Other forms of one layer are left to their values."""

    def operations(graph: Graph) -> dict[str, list[ops.Op]]:
        return {x.name: [node.op for node in x.body if not isinstance(node.op, ops.Reshape)] for x in graph.layers}

    in_file = operations(file.exact.graph)
    in_model = operations(file.compared)
    differing = []
    for own_name, name in file.names.items():
        own, other = in_file[own_name], in_model[name]
        if list(map(type, own)) == list(map(type, other)) and not all(map(serialize.are_equal, own, other)):
            differing.append(name)
    return differing


def explain(check: Check, file: QuantizedOnnxFile, exact_check: Check | None = None) -> None:
    """Add to the check of this file why it differs, or else where it still could.

    `exact_check` is that of `file.exactly()`. The model's own file needs none.
    """
    if file.hid_layers:
        check.notes.append(_HIDDEN_LAYERS)
    if exact_check is not None and exact_check.first is not None:
        check.faults.append(f"It is another network: computed exactly, it differs first at {exact_check.first.name}.")
        return
    changed = _layers_with_other_parameters(file) if exact_check is not None else []
    if changed:
        check.faults.append(f"It is another network: {listing(changed)} has other parameters, which no input shows.")
    if check.first is not None:
        check.notes += _why_it_differs(check, file, check.first)
        return
    _require_seen_tail_start(check, file)
    layers = {hazard.layer for hazard in hazards_in_file(file)}
    if layers and not changed:
        check.notes.append(
            f"That holds for these inputs on this CPU. bittrue inspect lists hazards in {len(layers)} layer(s)."
        )
