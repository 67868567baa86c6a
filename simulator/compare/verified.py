"""Exported files that have been run against simulate mode, ready to be written."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx

from bittrue.exporter.onnx import integer, traced
from bittrue.exporter.tflite import writer as tflite
from bittrue.files import onnx_metadata
from bittrue.files.errors import InputError, MismatchError, UnsupportedError, brief, choose, warn
from bittrue.files.values import Batch
from bittrue.layers.capture.captured import Captured
from bittrue.simulator import probes
from bittrue.simulator.compare import comparison
from bittrue.simulator.compare.comparison import Candidate
from bittrue.simulator.engines.litert.session import KERNELS
from bittrue.simulator.engines.litert.tflite_file import TFLiteFile
from bittrue.simulator.engines.onnxruntime.onnx_file import OnnxFile

_EXAMPLE_ROWS = 16  # of a large example, so many are enough


@dataclass(frozen=True)
class Options:
    simplify: bool = True
    remove_clamp: bool = False
    channels_last: bool = False


@dataclass(frozen=True)
class Verified:
    content: bytes
    exactness: onnx_metadata.Exactness
    compared: int  # values that were found equal to simulate mode's


def _trial_batches(captured: Captured, example: Batch) -> list[Batch]:
    """Two batch sizes, one of them 1, so that a frozen batch axis shows."""
    rest = tuple(x[1:_EXAMPLE_ROWS] for x in example)
    return [tuple(x[:1] for x in example), probes.join(rest, probes.standard(captured.input_shapes))]


def _require_equal(captured: Captured, example: Batch, candidates: Sequence[Candidate]) -> int:
    try:
        result = comparison.compare(captured, _trial_batches(captured, example), candidates)
    except InputError as error:
        raise UnsupportedError(f"{error}\nNothing was written. Does the model take any batch size?") from error
    if result:
        return result.checks[0].compared
    failed = next(check for check in result.checks if not check)
    if not captured.has_graph:
        raise UnsupportedError(
            f"{captured.lowered.obstacle} cannot be exported exactly. {failed} Use mode 'simplified'."
        )
    if captured.has_tail and failed.first and failed.first.kind == "output":
        raise UnsupportedError(f"torch does not export {captured.tail_names} faithfully. {failed} Rewrite that.")
    raise MismatchError(f"the export is not exact, so nothing was written. {failed} Please report this.")


def _checked_onnx(model: onnx.ModelProto, captured: Captured, example: Batch) -> Verified:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"the export is not valid ONNX, so nothing was written: {brief(error)}") from error
    labels = onnx_metadata.properties(model)
    name, content = f"mode {labels['mode']}", model.SerializeToString(deterministic=True)
    if labels["exactness"] == "inexact":
        file = OnnxFile(model, name, captured)
        for batch in _trial_batches(captured, example):
            file(batch)  # it must at least run
        return Verified(content, "inexact", 0)
    files = [OnnxFile(model, name, captured), OnnxFile(model, f"{name}, unoptimized", captured, optimize=False)]
    compared = _require_equal(captured, example, [comparison.onnx_candidate(file) for file in files])
    return Verified(content, "exact" if labels["exactness"] == "exact" else "unproven", compared)


def _traced(rounds: bool, captured: Captured, example: Batch, options: Options) -> Verified:
    model = traced.build(captured, rounds=rounds, remove_clamp=options.remove_clamp, tidy=options.simplify)
    try:
        verified = _checked_onnx(model, captured, example)
    except (MismatchError, UnsupportedError, InputError):
        if not options.simplify:
            raise
        return _traced(rounds, captured, example, replace(options, simplify=False))  # onnxsim may be at fault
    if rounds:
        captured.warn_if_unproven()
    return verified


def _announce_tail(captured: Captured) -> None:
    if captured.has_tail:
        warn(f"the file stops before {captured.tail_names}, which is left to the host. Mode 'full' keeps it.")


def _integer(captured: Captured, example: Batch, options: Options) -> Verified:
    # Written node by node, it has nothing for onnxsim to tidy.
    verified = _checked_onnx(integer.build(captured.graph), captured, example)
    _announce_tail(captured)
    return verified


def _tflite(captured: Captured, example: Batch, options: Options) -> Verified:
    content = tflite.build(captured.graph, channels_last=options.channels_last)
    files = [TFLiteFile(content, f"mode tflite, on {kernels} kernels", captured, kernels) for kernels in KERNELS]
    compared = _require_equal(captured, example, [comparison.tflite_candidate(file) for file in files])
    _announce_tail(captured)
    return Verified(content, "exact", compared)


MODES: dict[str, Callable[[Captured, Batch, Options], Verified]] = {
    "full": functools.partial(_traced, True),
    "simplified": functools.partial(_traced, False),
    "integer": _integer,
    "tflite": _tflite,
}


def build(captured: Captured, example: Batch, mode: str, options: Options) -> Verified:
    make = choose("mode", mode, MODES)
    if options.remove_clamp and mode != "simplified":
        raise InputError(f"remove_clamp would make mode '{mode}' inexact. It goes with mode 'simplified' alone.")
    if options.channels_last and mode != "tflite":
        raise InputError(f"mode '{mode}' keeps the module's axis order. channels_last goes with mode 'tflite' alone.")
    return make(captured, example, options)
