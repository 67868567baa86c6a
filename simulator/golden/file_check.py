"""Check an ONNX or TFLite file against a set: its values, the scales of its ports, and the nodes of its tail."""

from collections.abc import Callable

from bittrue.files import InputError, PathLike
from bittrue.graph.model import Model, Run
from bittrue.simulator.compare import port_scales, quantized_files, tail_nodes, tails
from bittrue.simulator.compare.own_exports import check_device, check_output_limits, check_state_ports, embedded_graph
from bittrue.simulator.compare.results import Check, require_same_outputs
from bittrue.simulator.compare.tail_nodes import TailNodes
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.onnxruntime.host_tail import tail_checksum
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import open_file
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile
from bittrue.simulator.golden.checking import compare_run, compare_tail_results
from bittrue.simulator.golden.fingerprint import coding
from bittrue.simulator.golden.sources import recorded_port_quantization, stored_standard_model
from bittrue.simulator.golden.store import GoldenSet, update_advice
from bittrue.simulator.reference import with_reference

# Loads the model that a set was recorded from, if its files are still as they were.
RecordedModelLoader = Callable[[], Model | None]


def _compare_values(golden: GoldenSet, file: FileRunner, run: Run) -> Check:
    """A file that ends elsewhere than the stored model is compared in its layers and in the tail's integers."""
    if not golden.has_tail or file.stops_before_tail == golden.stops_before_tail:
        require_same_outputs(file.name, golden.expected, run)
        return compare_run(golden, file.name, run, file.notes)
    if not (run.layers or golden.tail_results):
        raise InputError(
            f"{file.name}: ends elsewhere than the recording, and shows no layers. "
            f"Export it with --mode {golden.manifest['mode']}."
        )
    check = compare_run(golden, file.name, Run([], run.layers), file.notes)
    check.tensors += compare_tail_results(golden.tail_results, run.outputs)
    return check


def _recorded_tail_forms(golden: GoldenSet, load_recorded_model: RecordedModelLoader) -> list[TailNodes]:
    """A set before format 3 has them only in its sources or in its stored model."""
    if golden.version >= 3:
        return golden.manifest.get("tail_nodes") or []
    model = load_recorded_model()
    if model is not None:
        return list(tails.exported_forms(with_reference(model)))
    return [] if golden.stops_before_tail else [tail_nodes.nodes_of(golden.model)]


def _check_tail(
    check: Check, golden: GoldenSet, file: FileRunner, output_count: int, load_recorded_model: RecordedModelLoader
) -> None:
    """For a file that includes a tail. Equal values do not show that it is the set's."""
    forms: list[TailNodes] = []
    if isinstance(file, OnnxFile):
        tails.explain_unproven(check, file)
        checksum = file.tail_checksum if isinstance(file, QuantizedOnnxFile) else tail_checksum(file)
        if golden.tail_checksum and checksum.startswith(golden.tail_checksum):
            return
        forms = _recorded_tail_forms(golden, load_recorded_model)
        if tails.compare_nodes(check, forms, file):
            return
    remedy = f"Check a file that bittrue exported with --mode {golden.manifest['mode']}."
    if not golden.stops_before_tail:
        tails.require_equal_floats(check, remedy)
    elif golden.version < 3 and not forms:
        check.unchecked.append(f"The set does not hold its tail's nodes. {update_advice(golden)} to add them.")
    elif output_count != len(golden.tail_results):
        check.unchecked.append(f"Not all of its outputs can be compared with the set, which stops earlier. {remedy}")


def _check_coding(check: Check, golden: GoldenSet, path: PathLike) -> None:
    """A converted model's file tells its `encode` and `decode`. A file that does not has none that could differ."""
    for function in coding.of_file(path).changed_since(golden.manifest.get("coding") or {}):
        check.faults.append(f"Its `{function}` is not the recorded one.")


def check_file(golden: GoldenSet, path: PathLike, load_recorded_model: RecordedModelLoader = lambda: None) -> Check:
    graph = None if golden.has_simulate_mode else stored_standard_model(golden).graph
    file = open_file(path, golden.interface, graph).restarted(golden.is_sequence)
    run = file.run(golden.inputs, layers=True)
    check = _compare_values(golden, file, run)
    check_state_ports(check, golden.is_sequence, file)
    if golden.has_simulate_mode:
        port_scales.check_chip(check, file)
        check_output_limits(check, embedded_graph(golden.model), file)
    else:
        port_scales.check_standard_int8(check, recorded_port_quantization(golden), file)
        check_device(check, stored_standard_model(golden), file)
    if isinstance(file, QuantizedOnnxFile):
        exact_check = _compare_values(golden, file, file.exactly().run(golden.inputs, layers=True))
        quantized_files.explain(check, file, exact_check)
    _check_coding(check, golden, path)
    if golden.has_tail and not file.stops_before_tail:
        _check_tail(check, golden, file, len(run.outputs), load_recorded_model)
    return check
