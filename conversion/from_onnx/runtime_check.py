"""Check bittrue's reading of an ONNX file against ONNX Runtime, which is the judge of what the file computes.

Each output is compared, and so are the tensors ahead of its tail. What follows those tensors is computed from ONNX
Runtime's own values, so that indices must be equal, ties included. A graph that is only a translation is also checked
against the file that it was made from.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples, some
from bittrue.conversion.from_onnx import reference
from bittrue.conversion.from_onnx.module import OnnxModel
from bittrue.conversion.from_onnx.source_file import Original
from bittrue.conversion.from_torch.reading_check import difference
from bittrue.conversion.result import POOR_DECIBELS
from bittrue.files import UnsupportedError
from bittrue.files.values import Array
from bittrue.importer.onnx.input_ports import input_ports
from bittrue.precision.noise import decibels

_MOST_MISREAD = 1e-5  # relative noise
_MOST_ROUNDING = 0.1  # relative noise
_SIGMOID_ERROR = 5e-7  # ONNX Runtime's is absolute, however small the result
_CHECKED_INPUTS = 8
_MEASURED_INPUTS = 32  # rounding noise scatters, and needs more


def _batch(file: onnx.ModelProto, samples: Samples, count: int) -> Samples:
    """Some of the samples. Noise that stands in for a calibration is rounded where the file takes integers."""
    batch = []
    for x, port in zip(some(samples, count), input_ports(file.graph)):
        if port.takes_integers:
            limits = np.iinfo(port.dtype)
            x = x.round().clamp(float(limits.min), float(limits.max))
        batch.append(x)
    return tuple(batch)


def _as_tensors(values: dict[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in values.items()}


def _on_runtime(model: OnnxModel, file: onnx.ModelProto, batch: Samples) -> dict[str, Tensor]:
    """The values that ONNX Runtime gives the checked tensors in `file`, which is a form of the model's file."""
    return _as_tensors(reference.run(file, model.file_name, model.checked_tensors(), [x.numpy() for x in batch]))


def _require_alike(model: OnnxModel, runtime: str, expected: dict[str, Tensor], found: dict[str, Tensor]) -> None:
    for name, values in expected.items():
        if name not in model.results and values.shape == (1, *found[name].shape):
            values = values[0]  # the predictor has put an axis ahead of a tensor that does not start with the batch
        if difference(values, found[name], _SIGMOID_ERROR) <= _MOST_MISREAD:
            continue
        remedy = "Convert the model from its source, and please report this."
        if any(port.takes_integers for port in model.ports):
            remedy = "Arithmetic on integers truncates and wraps around. Export it with its input cast to float first."
        raise UnsupportedError(
            f"{model.file_name}: bittrue reads it differently from {runtime}, and '{name}' differs. {remedy}"
        )


def _check_translation(model: OnnxModel, original: Original, samples: Samples) -> None:
    file = model.source.proto
    batch = _batch(file, samples, model.only_batch or _CHECKED_INPUTS)
    arrays = [x.numpy() for x in batch]
    if model.is_quantized:  # the original rounds its activations, and the model does not
        outputs = [port.name for port in file.graph.output]
        expected = _as_tensors(original.run(outputs, arrays))
        found = _as_tensors(reference.run(file, model.file_name, outputs, arrays))
    else:
        expected = _as_tensors(original.run(model.checked_tensors(), arrays))
        found = model.compute(batch, go_on_from=expected)
    _require_alike(model, original.runtime, expected, found)


def check_reading(model: OnnxModel, samples: Samples) -> None:
    """Refuse a file that is misread, or that its runtime cannot run."""
    if model.source.original is not None:
        _check_translation(model, model.source.original, samples)
    batch = _batch(model.network.file, samples, model.only_batch or _CHECKED_INPUTS)
    expected = _on_runtime(model, model.network.file, batch)
    with model.without_saturation():
        _require_alike(model, "ONNX Runtime", expected, model.compute(batch, go_on_from=expected))


def check_rounding(model: OnnxModel, samples: Samples, ratios: Sequence[float]) -> None:
    """Refuse a quantized file whose outputs depend on rounding that the conversion has lost.

    `ratios` are the conversion's signal-to-noise ratios, which are measured against the file without its rounding.
    Where one is good although the rounding changes that output, the conversion does not follow the file.
    """
    batch = _batch(model.network.file, samples, model.only_batch or _MEASURED_INPUTS)
    rounded = _on_runtime(model, model.network.rounded, batch)
    unrounded = model.compute(batch)
    for result, ratio in zip(model.results, ratios):
        # Ahead of its tail an output differs least, as a close decision that is tipped does not count there.
        noise = min(
            difference(rounded[name], unrounded[name], model.network.steps.get(name, 0.0))
            for name in (result, *model.ahead_of_tail(result))
        )
        if noise > _MOST_ROUNDING and ratio >= POOR_DECIBELS:
            raise UnsupportedError(
                f"{model.file_name}: '{result}' depends on how the file rounds its activations, which this conversion "
                f"cannot copy. Without that it is only within {decibels(noise):.0f} dB of what the file gives. "
                "Convert the float model that the file was made from."
            )
