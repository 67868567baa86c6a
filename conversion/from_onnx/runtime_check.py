"""Check bittrue's reading of an ONNX file against ONNX Runtime, which is the judge of what the file computes.

Each output is compared, and so are the tensors ahead of its tail. What follows those tensors is computed from ONNX
Runtime's own values, so that indices must be equal, ties included.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from bittrue.conversion.calibration import Samples, some
from bittrue.conversion.from_onnx import reference
from bittrue.conversion.from_onnx.module import OnnxModel
from bittrue.conversion.from_torch.reading_check import difference
from bittrue.conversion.result import POOR_DECIBELS
from bittrue.files import InputError, UnsupportedError, brief
from bittrue.precision.noise import decibels
from bittrue.simulator.analysis.float_models import Predictor, onnx_predictor

_MOST_MISREAD = 1e-5  # relative noise
_MOST_ROUNDING = 0.1  # relative noise
_SIGMOID_ERROR = 5e-7  # ONNX Runtime's is absolute, however small the result
_CHECKED_INPUTS = 8
_MEASURED_INPUTS = 32  # rounding noise scatters, and needs more


def _batch(model: OnnxModel, samples: Samples, count: int) -> Samples:
    """Some of the samples. Noise that stands in for a calibration is rounded where the file takes integers."""
    batch = []
    for x, dtype in zip(some(samples, count), model.input_types):
        if dtype.kind in "iu":
            x = x.round().clamp(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
        batch.append(x)
    return tuple(batch)


def _predictor(file: onnx.ModelProto, name: str) -> Predictor:
    try:
        return onnx_predictor(file, name, optimize=False)
    except InputError:  # onnx's own default opset is often newer than ONNX Runtime's latest
        return onnx_predictor(reference.with_settled_opset(file), name, optimize=False)


def _on_runtime(model: OnnxModel, file: onnx.ModelProto, batch: Samples) -> dict[str, Tensor]:
    """The values that ONNX Runtime gives the checked tensors in `file`, which is a form of the model's file."""
    names = model.checked_tensors()
    try:
        run = _predictor(reference.in_float32(file, names), model.file_name)
        values = run([x.numpy() for x in batch])
    except InputError as error:
        raise UnsupportedError(
            f"{model.file_name}: ONNX Runtime cannot run it, so bittrue cannot check how it reads the file: "
            f"{brief(error.__cause__ or error)}\n"
            "Export it again with an opset that the installed onnxruntime has, or convert the torch model."
        ) from error
    return dict(zip(names, map(torch.from_numpy, values)))


def _misreading(model: OnnxModel, name: str) -> UnsupportedError:
    remedy = "Convert the torch model, and please report this."
    if any(dtype.kind in "iu" for dtype in model.input_types):
        remedy = "Arithmetic on integers truncates and wraps around. Export it with its input cast to float first."
    return UnsupportedError(
        f"{model.file_name}: bittrue reads it otherwise than ONNX Runtime does, and '{name}' differs. {remedy}"
    )


def check_reading(model: OnnxModel, samples: Samples) -> None:
    """Refuse a file that is misread, or that ONNX Runtime cannot run."""
    batch = _batch(model, samples, _CHECKED_INPUTS)
    expected = _on_runtime(model, model.network.file, batch)
    with model.without_saturation():
        found = model.compute(batch, go_on_from=expected)
    for name, values in expected.items():
        if difference(values, found[name], _SIGMOID_ERROR) > _MOST_MISREAD:
            raise _misreading(model, name)


def check_rounding(model: OnnxModel, samples: Samples, ratios: Sequence[float]) -> None:
    """Refuse a quantized file whose outputs depend on rounding that the conversion has lost.

    `ratios` are the conversion's signal-to-noise ratios, which are measured against the file without its rounding.
    Where one is good although the rounding changes that output, the conversion does not follow the file.
    """
    batch = _batch(model, samples, _MEASURED_INPUTS)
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
