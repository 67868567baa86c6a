"""A model against a recording: its values, a fresh export, and its fingerprint."""

from collections.abc import Iterator

from bittrue.exporter.modes import MODES, Options
from bittrue.files.values import Arrays
from bittrue.graph import in_onnx, interpreter
from bittrue.graph.model import Model, Run
from bittrue.importer.source import Source
from bittrue.simulator.compare import tails
from bittrue.simulator.compare.results import Change, Check, Comparison
from bittrue.simulator.engines.native import paths
from bittrue.simulator.engines.opening_files import every_way
from bittrue.simulator.engines.registry import ENGINES
from bittrue.simulator.engines.threads import default_threads
from bittrue.simulator.golden.checking import add_tail, check_stored, tally
from bittrue.simulator.golden.fingerprint import coding, taking
from bittrue.simulator.golden.fingerprint.changes import Fingerprint
from bittrue.simulator.golden.fingerprint.changes import changes as changed_layers
from bittrue.simulator.golden.sources import (
    circumstances,
    input_quantization,
    is_unchanged,
    options_of,
    recorded_input_quantization,
)
from bittrue.simulator.golden.store import GoldenSet, path_in, update_advice
from bittrue.simulator.reference import with_reference
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.placement.check import first_fault, unchecked_placement


def _changed_returns(recorded: list[dict[str, str]], current: list[dict[str, str]], named: bool) -> Iterator[Change]:
    before, now = ([f"result{x['name']}" for x in side] for side in (recorded, current))
    if before != now and (named or len(before) != len(now)):
        text = f"the outputs' names changed from {', '.join(before)} to {', '.join(now)}"
        yield Change("parameter", "output_names", text)
    for index, (old, new) in enumerate(zip(recorded, current)):
        if old["value"] != new["value"]:
            yield Change("parameter", f"output{index}", f"output{index} changed from {old['value']} to {new['value']}")


def _changed_input_quantization(golden: GoldenSet, model: Model) -> Iterator[Change]:
    recorded = recorded_input_quantization(golden)
    if recorded is None or not model.has_graph:
        return
    for index, (before, now) in enumerate(zip(recorded, input_quantization(model.graph))):
        for key in now:
            if before[key] != now[key]:
                yield Change("parameter", key, f"input{index}: {key} changed from {before[key]} to {now[key]}")


def _other_form(golden: GoldenSet, model: Model) -> bool:
    """Whether one tail is a file's nodes and the other a module's code, so that their expressions do not compare."""
    return golden.has_tail and model.tail is not None and bool(model.tail.file) != bool(golden.tail_checksum)


def _layer_fingerprints(golden: GoldenSet, model: Model) -> tuple[Fingerprint, Fingerprint]:
    """The recorded one and the current one, in a form in which they compare."""
    recorded = golden.manifest["layers"]
    if golden.manifest["version"] == 1:
        return recorded, taking.layers_of_format_1(model)
    current = taking.layers(model)
    if golden.keeps_types and not all("kind" in fields for fields in (*recorded.values(), *current.values())):
        # Format 2 hashed the classes of its release, and exports of that release lack their operators' definitions.
        # The set's stored model has the graph that was recorded, so the layers' bodies can be compared instead.
        stored_graph, _ = in_onnx.extract(golden.model)
        return taking.layers_in_graph(stored_graph, by_body=True), taking.layers_in_graph(model.graph, by_body=True)
    return recorded, current


def _changes(golden: GoldenSet, captured: Model, results: Arrays, outputs: int) -> Iterator[Change]:
    """`results` are the model's outputs, and `outputs` the number that a file of the set's mode has."""
    recorded = golden.manifest
    is_format_1 = recorded["version"] == 1
    returns = []
    if not (calls_only := is_format_1 or _other_form(golden, captured)):
        named = captured.file is None  # a file's outputs have only their order
        returns = list(_changed_returns(recorded["returns"], taking.returns(captured, results), named))
    yield from _changed_input_quantization(golden, captured)
    for layer, parameter, text in changed_layers(*_layer_fingerprints(golden, captured)):
        yield Change("parameter", parameter, text, layer)
    if outputs != len(recorded["outputs"]):
        yield Change(
            "parameter", "outputs", f"the number of outputs changed from {len(recorded['outputs'])} to {outputs}"
        )
    # The calls' names depend on their spelling, so from format 2 on they only sum up a change that is known.
    if (calls_only or returns) and (tail := taking.tail(captured)) != recorded["tail"]:
        before, now = (", ".join(calls) or "nothing" for calls in (recorded["tail"], tail))
        yield Change("parameter", "tail", f"the host's tail changed from {before} to {now}")
    yield from returns
    for name, value in options_of(captured).items():
        if recorded["options"].get(name) != value:
            yield Change("option", name, f"option {name} changed from {recorded['options'].get(name)} to {value}")


def _compare_tail_nodes(result: Comparison, golden: GoldenSet, captured: Model) -> None:
    """A file's tail and a module's have no expression in common, so both are compared as ONNX nodes."""
    recorded = golden.manifest.get("tail_nodes")
    current = list(tails.exported_forms(captured))
    if not (recorded and current):
        cause = "One is a file's and the other a module's, and their arguments cannot be compared."
        result.checks.append(Check("the host's tail", unchecked=[f"{cause} {update_advice(golden)} to record it."]))
    elif change := tails.change_between(recorded, current):
        result.changes.append(Change("parameter", "tail", change))


def _compare_code(result: Comparison, golden: GoldenSet) -> None:
    """What no vector can show of the model file. Where an earlier format did not record it, the bytes must be equal."""
    sources = golden.manifest["sources"]
    path = path_in(golden.folder, sources["model"])
    for function in coding.changed_functions(sources["coding"], path) if sources.get("coding") else ():
        result.changes.append(Change("parameter", function, f"`{function}` changed in {sources['model']}"))
    if "coding" in sources or is_unchanged(golden, "model"):
        return
    if coding.is_converted(path):
        lacking = "`encode` and `decode`"
    elif golden.manifest["version"] == 1 and golden.has_tail:
        lacking = "the arguments of the host's tail"
    else:
        return
    cause = f"has changed, and a set of format {golden.manifest['version']} does not hold {lacking}."
    remedy = f"{update_advice(golden)} if the change is intended."
    result.checks.append(Check(sources["model"], unchecked=[f"{cause} {remedy}"]))


def _check_placement(result: Comparison, model: Described) -> None:
    """A description's values are computed wherever it puts them, so no vector shows a wrong placement."""
    if fault := first_fault(model):
        result.checks.append(Check("placement", faults=[fault]))
    elif not model.description.is_placed:
        result.notes.append(unchecked_placement(model.description))


def check_model(golden: GoldenSet, model: Model, source: Source | None) -> Comparison:
    """Simulate mode, a fresh export, the native engine and the stored file."""
    captured, notes, inputs = with_reference(model), [], golden.inputs
    as_integer = golden.manifest["mode"] == "integer" and captured.has_graph
    if model.input_types != golden.interface.input_types:
        types = f"the inputs' types changed from {golden.interface.input_types} to {model.input_types}"
        return Comparison([check_stored(golden, [])], len(inputs[0]), changes=[Change("parameter", "inputs", types)])

    def as_recorded(run: Run) -> Run:
        if not as_integer:
            return run
        return Run(interpreter.outputs(model.graph, interpreter.with_glue(model.graph, inputs, run.layers)), run.layers)

    run = as_recorded(whole := captured.simulate(inputs, layers=True))
    content = MODES["integer" if as_integer else "full"].build(captured, Options())
    fresh = next(every_way(content, "fresh export", captured)).run(inputs, layers=True)
    checks = [
        add_tail(
            tally(golden, "simulate mode" if model.target.has_simulate_mode else "interpreter", run),
            golden,
            whole.outputs,
        ),
        tally(golden, "fresh export", fresh),
    ]
    if captured.has_graph and paths.is_built():
        native = ENGINES["native"](captured, default_threads()).run(inputs, layers=True)
        checks.append(tally(golden, "engine native", as_recorded(native)))
    changes = list(_changes(golden, captured, whole.outputs, len(run.outputs)))
    if as_integer and sum(model.hosted) > len(golden.tail_results) and not changes:
        gives = "gives" if golden.manifest["version"] == 1 else "gives in floating point"
        notes.append(f"The host's tail ({model.tail}) makes the same calls; what it {gives} is not checked.")
    checks.append(check_stored(golden, checks))
    result = Comparison(checks, len(inputs[0]), notes, changes)
    if _other_form(golden, model):
        _compare_tail_nodes(result, golden, captured)
    if source is not None:
        _compare_code(result, golden)
    if isinstance(model, Described):
        _check_placement(result, model)
    result.changes += circumstances(golden, source)
    return result
