"""Build an export in memory and verify it, so that a wrong file is never written.

An ONNX file must pass `onnx.checker`. A file of an exact mode must also equal the model's reference on trial inputs, in
every way that its runtime can run it. A file of an inexact mode must at least run.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx

from bittrue.exporter.modes import MODES, Options, left_out
from bittrue.files import BittrueError, InputError, MismatchError, UnsupportedError, brief, onnx_metadata, warn
from bittrue.files.values import Batch
from bittrue.graph.model import Model, Runner
from bittrue.simulator import probes
from bittrue.simulator.compare import comparison
from bittrue.simulator.compare.results import Check
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile
from bittrue.simulator.engines.opening_files import every_way

_EXAMPLE_ROWS = 16  # of a large example, so many are enough


class Verified(NamedTuple):
    content: bytes
    exactness: onnx_metadata.Exactness
    compared: int  # values that were found equal to the reference's


def _trial_batches(model: Model, example: Batch) -> list[Batch]:
    """Two batch sizes, one of them 1, so that a frozen batch axis shows."""
    first_input = tuple(values[:1] for values in example)
    other_inputs = tuple(values[1:_EXAMPLE_ROWS] for values in example)
    return [first_input, probes.join(other_inputs, probes.default_inputs(model))]


def _error_for(model: Model, failed: Check) -> BittrueError:
    """A difference is bittrue's fault only where the model's own code has no part in it."""
    if not model.has_graph:
        from bittrue.layers.capture.captured import with_module  # this needs torch

        obstacle = with_module(model).obstacle
        return UnsupportedError(f"{obstacle} cannot be exported exactly. {failed} Use mode 'simplified'.")
    if model.tail and not model.tail.file and failed.first and failed.first.kind == "output":
        return UnsupportedError(
            f"torch does not export {model.tail} faithfully. {failed} "
            "Rewrite that, or use mode 'integer', which leaves it to the host."
        )
    return MismatchError(f"the export is not exact, so nothing was written. {failed} Please report this.")


def _require_equal(model: Model, example: Batch, runners: Sequence[Runner]) -> int:
    """Returns the number of values that were compared. The tail's unproven outputs are not among them."""
    try:
        result = comparison.compare_with(model, _trial_batches(model, example), runners)
    except InputError as error:
        raise UnsupportedError(f"{error}\nNothing was written. Does the model take any batch size?") from error
    for check, runner in zip(result.checks, runners):
        if model.tail and not runner.stops_before_tail:
            unproven = [f"output{index}" for index in model.tail.tied]
            check.tensors = [
                tensor for tensor in check.tensors if tensor.kind == "layer" or tensor.name not in unproven
            ]
        if not check:
            raise _error_for(model, check)
    return result.checks[0].compared


def _require_valid_onnx(content: bytes) -> None:
    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"the export is not valid ONNX, so nothing was written: {brief(error)}") from error


def _build_and_verify(model: Model, example: Batch, mode_name: str, options: Options) -> Verified:
    mode = MODES[mode_name]
    content = mode.build(model, options)
    if mode.suffix == ".onnx":
        _require_valid_onnx(content)
    runners = list(every_way(content, f"mode {mode_name}", model))
    file = runners[0]
    if not mode.exact:
        for batch in _trial_batches(model, example):
            file.run(batch)
        return Verified(content, "inexact", compared=0)
    compared = _require_equal(model, example, runners)
    if model.is_sequence and isinstance(file, OnnxFile):  # a sequence runs one input at a time, so try a batch too
        compared += _require_equal(model.with_sequence(False), example, runners)
    is_unproven = isinstance(file, OnnxFile) and file.properties["exactness"] == "unproven"
    return Verified(content, "unproven" if is_unproven else "exact", compared)


def build(model: Model, example: Batch, mode_name: str, options: Options) -> Verified:
    """The verified file, with a warning if it is unproven or stops before the host's tail."""
    mode = MODES[mode_name]
    try:
        verified = _build_and_verify(model, example, mode_name, options)
    except (MismatchError, UnsupportedError, InputError) as error:
        may_be_onnxsim = mode.is_traced(model) and options.simplify and error.subject != "exporter"
        if not may_be_onnxsim:
            raise
        verified = _build_and_verify(model, example, mode_name, replace(options, simplify=False))
    if verified.exactness == "unproven" and model.tail and model.tail.file:
        warn(f"the tail ({model.tail}) may decide differently on another runtime or CPU. It is labelled 'unproven'.")
    elif verified.exactness == "unproven":
        model.warn_if_unproven()
    calls = left_out(model, mode_name)
    if calls:
        remedy = "Mode 'full' keeps it." if model.tail else "Only its source, in mode 'full', keeps it."
        warn(f"the file stops before {calls}, which is left to the host. {remedy}")
    return verified
