"""Files and engines against simulate mode, value by value. There is no tolerance."""

import functools
from collections.abc import Iterable, Sequence

from bittrue.exporter.modes import MODES, Options
from bittrue.files import PathLike, UnsupportedError
from bittrue.files.values import Batch, split
from bittrue.graph import interpreter
from bittrue.graph.model import Model, Run, Runner
from bittrue.simulator.compare import tails
from bittrue.simulator.compare.results import Comparison, Tally, require_same_outputs
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import every_way, open_file
from bittrue.simulator.engines.registry import engines_to_compare, open_engine
from bittrue.simulator.reference import with_reference

_WORKING_VALUES = 2**23  # in all layers together


def _engine(model: Model, name: str) -> Runner:
    engine = open_engine(model, name)
    engine.name = f"engine {name}"
    return engine


def _export(model: Model, name: str) -> Runner:
    if MODES[name].is_traced(model) and model.tail and model.tail.tied:
        raise UnsupportedError(f"it is not exact for this model, as {model.doubt}.")
    file = next(every_way(MODES[name].build(model, Options()), f"mode {name}", model))
    file.name = f"mode {name}"
    return file


def every_exact_form(model: Model) -> tuple[list[Runner], list[str]]:
    """Each engine and export mode that takes the model, and why any other does not."""
    makers = {f"engine {name}": functools.partial(_engine, model, name) for name in engines_to_compare(model)}
    makers |= {f"mode {name}": functools.partial(_export, model, name) for name, mode in MODES.items() if mode.exact}
    runners, refusals = [], []
    for name in sorted(makers, key=lambda name: "lite" in name):  # those of the optional extra come last
        try:
            runners.append(makers[name]())
        except UnsupportedError as error:
            refusals.append(f"Not compared: {name}: {error}")
    if not runners:
        raise UnsupportedError("\n".join(refusals))
    if isinstance(model.file, StandardFile) and model.file.obstacle:
        return runners, [*refusals, f"Not compared: tflite-micro itself: {model.file.obstacle}"]
    return [*runners, *([model.file] if model.file else [])], refusals


def compare_with(model: Model, batches: Iterable[Batch], runners: Sequence[Runner]) -> Comparison:
    tallies = [Tally(runner.name, runner.notes) for runner in runners]
    inexact = model.tail.inexact if model.tail else ()
    rows, count = model.rows_within(_WORKING_VALUES, every_layer=True), 0
    for batch in (piece for whole in batches for piece in split(whole, rows)):
        simulated = model.simulate(batch, layers=True)
        for runner, tally in zip(runners, tallies):
            expected, actual = simulated, runner.run(batch, layers=True)
            if stops := runner.stops_before_tail and model.tail:
                tensors = interpreter.with_glue(model.graph, batch, simulated.layers)
                expected = Run(interpreter.outputs(model.graph, tensors), simulated.layers)
            require_same_outputs(runner.name, expected, actual)
            tally.add(expected, actual, len(batch[0]), () if stops else inexact)
        count += len(batch[0])
    for runner, tally in zip(runners, tallies):
        tally.check.notes += runner.hazards if tally.check.first else ()
    notes = [f"The host computes {model.tail} in floating point, whose last bits depend on the runtime."]
    return Comparison([tally.check for tally in tallies], count, notes if any(inexact) else [])


def _compare_with_file(captured: Model, batches: Iterable[Batch], path: PathLike) -> Comparison:
    """Unlike a fresh export, a file may have another tail than the model."""
    file = open_file(path, captured)
    result = compare_with(captured, batches, [file])
    if captured.tail is None or file.stops_before_tail:
        return result
    (check,) = result.checks
    from_chip = [index for index, is_hosted in enumerate(captured.hosted) if not is_hosted]
    is_settled = isinstance(file, OnnxFile) and tails.judge(check, tails.exported_forms(captured, from_chip), file)
    if not is_settled:
        tails.require_equal_floats(check, "Check a file that bittrue export wrote, or one that stops before the tail.")
    return result


def compare(model: Model, batches: Iterable[Batch], against: PathLike | None) -> Comparison:
    captured = with_reference(model)
    if against is not None:
        return _compare_with_file(captured, batches, against)
    runners, refusals = every_exact_form(captured)
    result = compare_with(captured, batches, runners)
    result.notes += refusals
    return result
