"""A golden set as the vectors of a self-test. A set of another model would fail on a board that is right."""

from pathlib import Path

from bittrue.exporter.firmware.selftest import Vectors
from bittrue.files import InputError, UnsupportedError, muted
from bittrue.files.values import Arrays
from bittrue.graph import interpreter
from bittrue.graph.model import Model
from bittrue.simulator.firmware.job import Job
from bittrue.simulator.golden import store
from bittrue.simulator.golden.finding import MANIFEST, holds_a_set
from bittrue.simulator.golden.header import chip_outputs
from bittrue.simulator.golden.model_check import check_model
from bittrue.simulator.golden.store import GoldenSet
from bittrue.targets.max7800x.described import Described
from bittrue.targets.tflite_micro.target import BUILDS


def read_set(folder: Path) -> GoldenSet:
    if not folder.is_dir() or not holds_a_set(folder):
        raise InputError(
            f"{folder}: is no golden set. Name the folder that has its {MANIFEST}, as bittrue golden record writes it."
        )
    return store.read(folder)


def _require_same_device(golden: GoldenSet, model: Model) -> None:
    recorded = golden.manifest["options"]["device"]
    if recorded == model.target.name:
        return
    remedy = "Record one with bittrue golden record."
    if recorded in BUILDS and model.target.name in BUILDS:
        remedy += f" If it is this file's, and the board computes as {recorded}, add --device {recorded} instead."
    raise InputError(
        f"{golden.folder}: is not a set of this model: it was recorded for {recorded}, and the model is for "
        f"{model.target.name}. {remedy}"
    )


def _difference(golden: GoldenSet, model: Model) -> str | None:
    """The first thing that shows the set not to be this model's."""
    if golden.input_shapes != model.input_shapes:
        return f"its inputs have the shapes {golden.input_shapes}, and the model's {model.input_shapes}"
    if golden.is_sequence and not model.has_state:
        return "it is a sequence, and the model has no state"
    with muted():
        result = check_model(golden, model.with_sequence(golden.is_sequence), source=None)
    if not result.differs:
        return None
    causes = [change.text for change in result.changes if change.fails]
    return causes[0] if causes else str(next(check for check in result.checks if check.differs)).rstrip(".")


def _require_comparable(golden: GoldenSet, job: Job) -> None:
    """The set must hold just the outputs that the device gives."""
    if golden.hosted_outputs or (golden.stops_before_tail and not job.program.has_own_order):
        raise UnsupportedError(
            f"{golden.folder}: the model ends in floating point ({job.model.tail}), whose last bits depend on the "
            "processor, so a self-test cannot judge it. Leave out --golden, or make a model without that end."
        )


def _dequantized(job: Job, outputs: Arrays) -> Arrays:
    return job.program.encoding.without_host().decode(outputs)


def vectors_of(golden: GoldenSet, job: Job) -> Vectors:
    _require_same_device(golden, job.model)
    starts_afresh = job.model.has_state and not golden.is_sequence
    difference = _difference(golden, job.model)
    if difference is None:
        _require_comparable(golden, job)
        return Vectors(golden.inputs, chip_outputs(golden), _dequantized(job, golden.expected.outputs), starts_afresh)

    if job.other_form is None or _difference(golden, job.other_form.model) is not None:
        remedy = "Record one with bittrue golden record. If the model was meant to change, run bittrue golden update."
        if isinstance(job.model, Described) and "firmware" not in golden.manifest:
            remedy += " For a set of the model file, name that as MODEL, and the description in --description."
        raise InputError(f"{golden.folder}: is not a set of this model: {difference}. {remedy}")
    graph = job.model.graph
    (rows,) = golden.inputs
    inputs = (rows.reshape(len(rows), *job.model.input_shapes[0]),)
    outputs = interpreter.outputs(graph, interpreter.run(graph, inputs))
    return Vectors(inputs, chip_outputs(golden), _dequantized(job, outputs), starts_afresh, job.other_form.selections)
