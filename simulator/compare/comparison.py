"""Compare engines and files with a model's reference, value by value. There is no tolerance.

The reference is simulate mode for a model that has it, and otherwise the NumPy interpreter. Inputs are run in pieces,
so that memory does not grow with their number.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from bittrue.exporter.modes import MODES, Options
from bittrue.files import PathLike, UnsupportedError
from bittrue.files.values import Batch, split
from bittrue.graph import interpreter
from bittrue.graph.model import Model, Run, Runner
from bittrue.graph.port_quantization import PortQuantization
from bittrue.importer import conversion_record
from bittrue.simulator.compare import port_scales, quantized_files, tails
from bittrue.simulator.compare.own_exports import check_device, check_output_limits, check_state_ports
from bittrue.simulator.compare.results import Check, Comparison, Tally, require_same_outputs
from bittrue.simulator.compare.source import comparing as with_source
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import every_way, open_file
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile
from bittrue.simulator.engines.registry import engines_to_compare, open_engine
from bittrue.simulator.reference import notes_on_state, open_reference, with_reference

_WORKING_VALUES = 2**23  # in all layers of one piece together


def ahead_of_tail(model: Model, batch: Batch, run: Run) -> Run:
    """The run with the graph's outputs in place of the model's. They are rebuilt from the run's layers."""
    if model.is_sequence and model.tail is None:  # its glue may read a state, which no layer shows
        return run
    tensors = interpreter.with_glue(model.graph, batch, run.layers)
    return Run(interpreter.outputs(model.graph, tensors), run.layers)


def _pieces(model: Model, batches: Iterable[Batch]) -> Iterator[Batch]:
    rows = model.rows_within(_WORKING_VALUES, every_layer=True)
    for batch in batches:
        yield from split(batch, rows)


def compare_with(model: Model, batches: Iterable[Batch], runners: Sequence[Runner]) -> Comparison:
    """One check for each runner. `model` has been through `with_reference`."""
    tallies = [Tally(runner.name, runner.notes) for runner in runners]
    inexact_flags = model.tail.inexact if model.tail else ()
    inexact_outputs = [index for index, is_inexact in enumerate(inexact_flags) if is_inexact]
    count = 0
    simulation = open_reference(model)
    runners = [runner.restarted(model.is_sequence) for runner in runners]
    for batch in _pieces(model, batches):
        reference = simulation.run(batch, layers=True)
        for runner, tally in zip(runners, tallies):
            actual = runner.run(batch, layers=True)
            lacks_tail = model.tail is not None and runner.stops_before_tail
            expected = ahead_of_tail(model, batch, reference) if lacks_tail else reference
            require_same_outputs(runner.name, expected, actual)
            tally.add(expected, actual, len(batch[0]), () if lacks_tail else inexact_outputs)
        count += len(batch[0])
    result = Comparison([tally.check for tally in tallies], count)
    for runner, check in zip(runners, result.checks):
        if check.first:
            check.notes += runner.hazards
    result.notes += notes_on_state(model, count)
    if inexact_outputs:
        result.notes.append(f"The host computes {model.tail} in floating point, whose last bits depend on the runtime.")
    return result


def _engine_runner(model: Model, name: str) -> Runner:
    engine = open_engine(model, name)
    engine.name = f"engine {name}"
    return engine


def _export_runner(model: Model, name: str) -> Runner:
    mode = MODES[name]
    if mode.is_traced(model) and model.tail and model.tail.tied:
        raise UnsupportedError(f"it is not exact for this model, as {model.doubt}.")
    file = next(every_way(mode.build(model, Options()), f"mode {name}", model))
    file.name = f"mode {name}"
    return file


def _every_exact_form(model: Model) -> tuple[list[Runner], list[str]]:
    """A runner for each engine and exact export mode that takes the model, and a note for each that does not."""
    openers: dict[str, Callable[[], Runner]] = {}
    for name in engines_to_compare(model):
        openers[f"engine {name}"] = functools.partial(_engine_runner, model, name)
    for name, mode in MODES.items():
        if mode.exact:
            openers[f"mode {name}"] = functools.partial(_export_runner, model, name)
    runners = []
    refusals = []
    for name in sorted(openers, key=lambda name: "lite" in name):  # those that need the optional LiteRT come last
        try:
            runners.append(openers[name]())
        except UnsupportedError as error:
            refusals.append(f"Not compared: {name}: {error}")
    if not runners:
        raise UnsupportedError("\n".join(refusals))
    if isinstance(model.file, StandardFile) and model.file.obstacle:
        refusals.append(f"Not compared: tflite-micro itself: {model.file.obstacle}")
    elif isinstance(model.file, QuantizedOnnxFile):
        runners.append(model.file.afresh(f"{model.file.name}, on ONNX Runtime"))
    elif model.file and model.is_sequence and not model.file.has_state:
        refusals.append(f"Not compared: {model.file.name}: it has no inputs and outputs for the state.")
    elif model.file:
        runners.append(model.file)
    return runners, refusals


def _check_tail(check: Check, model: Model, file: FileRunner) -> None:
    """For a file that includes a tail. Equal values do not show that it is the model's."""
    if isinstance(file, QuantizedOnnxFile) and model.tail and file.tail_checksum == model.tail.checksum:
        return
    if isinstance(file, OnnxFile):
        tails.explain_unproven(check, file)
        chip_outputs = [index for index, is_hosted in enumerate(model.hosted) if not is_hosted]
        if tails.compare_nodes(check, tails.exported_forms(model, skipped=chip_outputs), file):
            return
    tails.require_equal_floats(check, "Check a file that bittrue export wrote, or one that stops before the tail.")


def _check_coding(check: Check, model: Model, path: PathLike) -> None:
    """Two forms of a converted model must have one encoding, as far as both have stored it."""
    own = None if model.conversion is None else model.encoding
    record = None if own is None else conversion_record.of_export(path)
    if own is None or record is None or record.encoding is None:
        return
    other = record.encoding.fitted_to(model.input_shapes, model.output_shapes)
    if other is None or other.inputs != own.inputs or (other.outputs and own.outputs and other.outputs != own.outputs):
        check.faults.append("Its `encode` or `decode` is not the model's.")


def _compare_with_file(model: Model, batches: Iterable[Batch], path: PathLike) -> Comparison:
    """Unlike a fresh export, a file may have other scales or another tail than the model."""
    file = open_file(path, model, model.lowered)
    if isinstance(file, QuantizedOnnxFile):
        result = compare_with(model, batches, [file, file.exactly()])
        exact_check = result.checks.pop()
        quantized_files.explain(result.checks[0], file, exact_check)
    else:
        result = compare_with(model, batches, [file])
    (check,) = result.checks
    check_state_ports(check, model.is_sequence, file)
    if model.target.has_simulate_mode:
        port_scales.check_chip(check, file)
        check_output_limits(check, model.lowered, file)
    else:
        port_scales.check_standard_int8(check, PortQuantization.of_graph(model.graph), file)
        check_device(check, model, file)
    _check_coding(check, model, path)
    if model.tail is not None and not file.stops_before_tail:
        _check_tail(check, model, file)
    return result


def compare(model: Model, batches: Iterable[Batch], against: PathLike | None) -> Comparison:
    """Compare with the file `against`, or else with every engine and exact export mode."""
    model = with_reference(model)
    if against is not None:
        source = with_source.find_source(model, against)
        if source is not None:
            return with_source.compare(model, batches, source)
        return _compare_with_file(model, batches, against)
    runners, refusals = _every_exact_form(model)
    result = compare_with(model, batches, runners)
    if isinstance(runners[-1], QuantizedOnnxFile):
        quantized_files.explain(result.checks[-1], runners[-1])
    result.notes += refusals
    return result
