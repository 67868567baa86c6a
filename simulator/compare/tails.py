"""Whether an ONNX file ends in the same host tail as a model.

Values cannot settle that: the last bits of a float depend on the runtime, and there may be no input that falls between
two thresholds. So the model is exported afresh, and the nodes of the two files are compared, from each output that the
host computes back to the chip's layers. A tail has two *forms*, as it is written with onnxsim and without.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import Enum, auto

import onnx

from bittrue.exporter.modes import MODES, Options
from bittrue.files import UnsupportedError, reading
from bittrue.graph.model import Model
from bittrue.simulator.compare.results import Check
from bittrue.simulator.compare.tail_nodes import LAYER, TailNodes, as_text, layers_read, nodes_of
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile


class _Match(Enum):
    SAME = auto()
    OTHER_DETAILS = auto()  # the same operators, with other attributes or constants
    OTHER_OPERATORS = auto()


def exported_forms(model: Model, skipped: Container[int] = ()) -> Iterator[TailNodes]:
    """The model's tail as mode `full` writes it, without the `skipped` outputs. Nothing if torch cannot export it."""
    for simplify in (True, False):
        try:
            content = MODES["full"].build(model, Options(simplify=simplify))
        except UnsupportedError:
            return
        yield nodes_of(onnx.load_from_string(content), skipped)


def _match(expected: TailNodes, actual: TailNodes, names_layers: bool) -> _Match:
    """Walk both tails from their outputs. Unless `actual` names its layers, any term of it may be a layer."""
    pending = list(itertools.zip_longest(expected["outputs"], actual["outputs"]))
    visited = set()
    match = _Match.SAME
    while pending:
        pair = pending.pop()
        if pair in visited or pair == (None, None):
            continue
        visited.add(pair)
        expected_position, actual_position = pair
        if expected_position is None or actual_position is None:
            return _Match.OTHER_OPERATORS
        expected_term = expected["terms"][expected_position]
        actual_term = actual["terms"][actual_position]
        if expected_term["operator"] == LAYER and not names_layers:
            continue
        if expected_term["operator"] != actual_term["operator"]:
            return _Match.OTHER_OPERATORS
        if expected_term["details"] != actual_term["details"]:
            match = _Match.OTHER_DETAILS
        pending += itertools.zip_longest(expected_term["operands"], actual_term["operands"])
    return match


def _describe_change(expected: TailNodes, actual: TailNodes) -> str:
    return f"host's tail changed from {as_text(expected)} to {as_text(actual)}"


def change_between(recorded: Sequence[TailNodes], current: Sequence[TailNodes]) -> str | None:
    """How the tails of two of bittrue's own exports differ. None if they have a form in common."""
    for recorded_form, current_form in itertools.product(recorded, current):
        if _match(recorded_form, current_form, names_layers=True) == _Match.SAME:
            return None
    return f"the {_describe_change(recorded[0], current[0])}"


def compare_nodes(check: Check, forms: Iterable[TailNodes], file: OnnxFile) -> bool:
    """Add a fault to `check` if the file has another tail than `forms`. Returns whether the nodes settle the question.

    In another tool's file they may not: it names no layers, and may write the same tail with other operators. Only the
    same operators with other attributes or constants are a fault there.
    """
    fault = None
    for form in forms:
        names_layers = bool(file.layers) and layers_read(form) <= file.layers.keys()
        skipped = [index for index, position in enumerate(form["outputs"]) if position is None]
        with reading(file.name, "an ONNX model"):
            in_file = nodes_of(file.model, skipped)
        match = _match(form, in_file, names_layers)
        if match == _Match.SAME:
            return names_layers
        if fault is None and (names_layers or match == _Match.OTHER_DETAILS):
            fault = f"The {_describe_change(form, in_file)} in this file."
    if fault is None:
        return False
    check.faults.append(fault)
    return True


def require_equal_floats(check: Check, remedy: str) -> None:
    """Where nothing shows that the tail is the same, its floats must be equal to the last bit."""
    if check.differing_floats:
        check.unchecked.append(
            f"The host's float results differ, and nothing shows whether rounding or another tail is why. {remedy}"
        )


def explain_unproven(check: Check, file: OnnxFile) -> None:
    """If a file that is labelled unproven differs only in its outputs, say that its tail is the likely cause."""
    if check.first and check.first.kind == "output" and file.properties.get("exactness") == "unproven":
        check.notes.append(
            "The file is labelled unproven: its tail may decide differently in ONNX and in torch. "
            "Mode 'integer' leaves the tail to the host."
        )
