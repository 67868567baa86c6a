"""Check a model against a set.

Its values are compared four times: from its reference, from a fresh export, from the native engine and from the set's
stored model. Then comes what no vector may show: its fingerprint, its `encode` and `decode`, and its placement.
"""

from bittrue.exporter.modes import MODES, Options
from bittrue.graph.model import Model, Run
from bittrue.importer.source import Source
from bittrue.simulator.compare import tails
from bittrue.simulator.compare.comparison import ahead_of_tail
from bittrue.simulator.compare.results import Change, Check, Comparison
from bittrue.simulator.engines.native import paths
from bittrue.simulator.engines.opening_files import every_way
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.golden.checking import (
    check_stored_model,
    compare_run,
    compare_tail_results,
    note_initial_state_only,
)
from bittrue.simulator.golden.fingerprint import coding
from bittrue.simulator.golden.model_changes import changes_in, has_tail_in_other_form
from bittrue.simulator.golden.sources import changed_circumstances, is_unchanged
from bittrue.simulator.golden.store import GoldenSet, update_advice
from bittrue.simulator.reference import open_reference, with_reference
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.placement.check import first_fault, unchecked_placement


def _export_mode(golden: GoldenSet, model: Model) -> str:
    """That of the stored model, unless the model can no longer be exported in it."""
    return "integer" if golden.manifest["mode"] == "integer" and model.has_graph else "full"


def _as_recorded(golden: GoldenSet, model: Model, run: Run) -> Run:
    """The run with the outputs that the stored model has, which in mode `integer` stops before the tail."""
    return ahead_of_tail(model, golden.inputs, run) if _export_mode(golden, model) == "integer" else run


def _unproven_outputs(model: Model) -> list[int]:
    """The outputs that another processor or runtime may decide differently. Only their expressions can be judged."""
    if model.tail is None:
        return []
    if model.tail.file:  # which runs on ONNX Runtime, while the set may have torch's results
        return [index for index, is_inexact in enumerate(model.tail.inexact) if is_inexact]
    return list(model.tail.tied)


def _excuse_unproven_outputs(checks: list[Check], golden: GoldenSet, model: Model) -> None:
    """Have their differences reported, but not judged."""
    prefix = "the host's output" if golden.stops_before_tail else "output"
    names = [f"{prefix}{index}" for index in _unproven_outputs(model)]
    for check in checks:
        for tensor in check.tensors:
            if tensor.kind == "output" and tensor.name in names and tensor.shapes is None:
                tensor.kind = "tail"


def _check_values(golden: GoldenSet, model: Model, reference: Run, as_recorded: Run) -> list[Check]:
    """`reference` is what the model computes for the set's inputs, and `as_recorded` what a set stores of it."""
    name = "simulate mode" if model.target.has_simulate_mode else "interpreter"
    reference_check = compare_run(golden, name, as_recorded)
    reference_check.tensors += compare_tail_results(golden.tail_results, reference.outputs)

    content = MODES[_export_mode(golden, model)].build(model, Options())
    export = next(every_way(content, "fresh export", model)).restarted(model.is_sequence)
    checks = [reference_check, compare_run(golden, "fresh export", export.run(golden.inputs, layers=True))]

    if model.has_graph and paths.is_built():
        native = open_engine(model, "native").run(golden.inputs, layers=True)
        checks.append(compare_run(golden, "engine native", _as_recorded(golden, model, native)))
    checks.append(check_stored_model(golden, checks))
    if golden.version > 1:  # format 1 has no expressions that could be judged in their place
        _excuse_unproven_outputs(checks, golden, model)
    return checks


def _compare_tail_nodes(result: Comparison, golden: GoldenSet, model: Model) -> None:
    """A file's tail and a module's have no expression in common, so both are compared as ONNX nodes."""
    recorded = golden.manifest.get("tail_nodes")
    current = list(tails.exported_forms(model))
    if not (recorded and current):
        cause = "One is a file's and the other a module's, and their arguments cannot be compared."
        result.checks.append(Check("the host's tail", unchecked=[f"{cause} {update_advice(golden)} to record it."]))
        return
    change = tails.change_between(recorded, current)
    if change:
        result.changes.append(Change("parameter", "tail", change))


def _require_same_source(result: Comparison, golden: GoldenSet, lacking: str) -> None:
    """Where an earlier format did not record a part of the model file, the file's bytes must be equal."""
    if not is_unchanged(golden, "model"):
        cause = f"has changed, and a set of format {golden.version} does not hold {lacking}."
        remedy = f"{update_advice(golden)} if the change is intended."
        result.checks.append(Check(golden.manifest["sources"]["model"], unchecked=[f"{cause} {remedy}"]))


def _compare_coding(result: Comparison, golden: GoldenSet, model: Model, source: Source | None) -> None:
    """Compare a converted model's `encode` and `decode`, or say that they are not checked."""
    recorded = golden.manifest.get("coding")
    current = coding.of_model(model, source)
    if recorded:
        unchecked = list(recorded) if current is None else current.unchecked(recorded)
        if unchecked:
            result.notes.append(
                f"Not checked: {' and '.join(f'`{name}`' for name in unchecked)}, as this model does not tell the file "
                "that they are in. Pass a model that `bittrue.load` read from the converted folder."
            )
    if recorded and current is not None:
        for function in current.changed_since(recorded):
            result.changes.append(Change("parameter", function, f"`{function}` changed in {current.file_name}"))
    elif current is not None and current.texts:
        if golden.version < 3 and current.is_in_source:
            _require_same_source(result, golden, "`encode` and `decode`")
        else:
            advice = f"{update_advice(golden)} to cover them."
            result.notes.append(f"Not checked: `encode` and `decode`, which the set does not hold. {advice}")


def _check_placement(result: Comparison, golden: GoldenSet, model: Described) -> None:
    """A description's values are computed wherever it puts them, so no vector shows a wrong placement."""
    fault = first_fault(model)
    if fault:
        result.checks.append(Check("placement", faults=[fault]))
    elif not model.description.is_placed and golden.manifest.get("firmware"):
        cause = "The description had one when the set was recorded, and now has none."
        remedy = f"Restore the processors. {update_advice(golden)} with --force (force=True) to go on without."
        result.checks.append(Check("placement", unchecked=[f"{cause} {remedy}"]))
    elif not model.description.is_placed:
        result.notes.append(unchecked_placement(model.description))


def check_model(golden: GoldenSet, loaded: Model, source: Source | None) -> Comparison:
    """`source` is what the model was loaded from, or None for one that the caller passed."""
    model = with_reference(loaded)
    if model.input_types != golden.interface.input_types:
        text = f"the inputs' types changed from {golden.interface.input_types} to {model.input_types}"
        return Comparison([check_stored_model(golden)], golden.count, changes=[Change("parameter", "inputs", text)])

    reference = open_reference(model).run(golden.inputs, layers=True)
    as_recorded = _as_recorded(golden, model, reference)
    result = Comparison(_check_values(golden, model, reference, as_recorded), golden.count)
    result.changes += changes_in(golden, model, reference.outputs, len(as_recorded.outputs))

    has_unrecorded_outputs = _export_mode(golden, model) == "integer" and sum(model.hosted) > len(golden.tail_results)
    if has_unrecorded_outputs and not result.changes:
        gives = "gives" if golden.version == 1 else "gives in floating point"
        result.notes.append(f"The host's tail ({model.tail}) makes the same calls; what it {gives} is not checked.")
    if has_tail_in_other_form(golden, model):
        _compare_tail_nodes(result, golden, model)
    if source is not None and golden.version == 1 and golden.has_tail:
        _require_same_source(result, golden, "the arguments of the host's tail")
    if (model.has_state or model.omits_state) and not golden.is_sequence:
        note_initial_state_only(result)
    _compare_coding(result, golden, loaded, source)
    if isinstance(loaded, Described):
        _check_placement(result, golden, loaded)
    result.changes += changed_circumstances(golden, source)
    return result
