"""Exported files that have been run against simulate mode, ready to be written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx

from bittrue.exporter.modes import MODES, Options, left_out
from bittrue.files import InputError, MismatchError, UnsupportedError, brief, onnx_metadata, warn
from bittrue.files.values import Batch
from bittrue.graph.model import Model, Runner
from bittrue.simulator import probes
from bittrue.simulator.compare import comparison
from bittrue.simulator.engines.opening_files import every_way

_EXAMPLE_ROWS = 16  # of a large example, so many are enough


class Verified(NamedTuple):
    content: bytes
    exactness: onnx_metadata.Exactness
    compared: int  # values that were found equal to simulate mode's


def _trial_batches(captured: Model, example: Batch) -> list[Batch]:
    """Two batch sizes, one of them 1, so that a frozen batch axis shows."""
    rest = tuple(x[1:_EXAMPLE_ROWS] for x in example)
    return [tuple(x[:1] for x in example), probes.join(rest, probes.default_inputs(captured))]


def _require_equal(captured: Model, example: Batch, runners: Sequence[Runner]) -> int:
    try:
        result = comparison.compare_with(captured, _trial_batches(captured, example), runners)
    except InputError as error:
        raise UnsupportedError(f"{error}\nNothing was written. Does the model take any batch size?") from error
    for check, runner in zip(result.checks, runners):
        if captured.tail and not runner.stops_before_tail:  # such a file is labelled unproven for these outputs
            tied = [f"output{index}" for index in captured.tail.tied]
            check.tensors = [x for x in check.tensors if x.kind == "layer" or x.name not in tied]
    if result:
        return result.checks[0].compared
    failed = next(check for check in result.checks if not check)
    if not captured.has_graph:
        raise UnsupportedError(
            f"{getattr(captured, 'obstacle', None)} cannot be exported exactly. {failed} Use mode 'simplified'."
        )
    if captured.tail and failed.first and failed.first.kind == "output":
        raise UnsupportedError(
            f"torch does not export {captured.tail} faithfully. {failed} "
            "Rewrite that, or use mode 'integer', which leaves it to the host."
        )
    raise MismatchError(f"the export is not exact, so nothing was written. {failed} Please report this.")


def _checked(captured: Model, example: Batch, name: str, options: Options) -> Verified:
    mode = MODES[name]
    content = mode.build(captured, options)
    try:
        if mode.suffix == ".onnx":
            onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"the export is not valid ONNX, so nothing was written: {brief(error)}") from error
    runners = list(every_way(content, f"mode {name}", captured))
    if not mode.exact:
        for batch in _trial_batches(captured, example):
            runners[0].run(batch)  # it must at least run
        return Verified(content, "inexact", 0)
    return Verified(
        content,
        "unproven" if mode.is_traced(captured) and captured.doubt else "exact",
        _require_equal(captured, example, runners),
    )


def build(captured: Model, example: Batch, name: str, options: Options) -> Verified:
    mode = MODES[name]
    try:
        verified = _checked(captured, example, name, options)
    except (MismatchError, UnsupportedError, InputError) as error:
        if not (mode.is_traced(captured) and options.simplify) or error.subject == "exporter":
            raise
        verified = _checked(captured, example, name, replace(options, simplify=False))  # onnxsim may be at fault
    if verified.exactness == "unproven":
        captured.warn_if_unproven()
    if calls := left_out(captured, mode.is_traced(captured), mode.exact):
        remedy = "Mode 'full' keeps it." if captured.tail else "Only its source, in mode 'full', keeps it."
        warn(f"the file stops before {calls}, which is left to the host. {remedy}")
    return verified
