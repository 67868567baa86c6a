"""Opens the float model that `--float` names, to be scored beside the quantized one or compared with it.

For a converted model on real data, or a quantized ONNX file, that is the file or the torch model that it came
from. For any other, it is the same model file with its trained checkpoint.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bittrue.files import InputError, PathLike
from bittrue.importer.source import Source, names_tflite
from bittrue.simulator.analysis.model_inputs import ModelInputs
from bittrue.simulator.loading.provided_modules import provided
from bittrue.simulator.loading.trained_module import load_trained
from bittrue.targets.max7800x.devices import MAX78000, Device
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def named_float_model(
    source: Source, inputs: ModelInputs, weights: Path | None, model_file: str | None, arguments: Mapping[str, Any]
) -> Iterator[Any]:
    """Yields what `bittrue.evaluate` takes as `float_model`, or None if none is named.

    `weights` is the value of --float. `model_file` is that of --float-model, whose factory gets the `arguments`.
    """
    is_real = inputs.coding is not None or inputs.model.target.has_ports_of_float_model
    is_whole_model = weights is not None and (weights.suffix.lower() == ".onnx" or names_tflite(weights))
    if model_file and (weights is None or is_whole_model):
        raise InputError(
            f"--float-model {model_file}: needs its weights as --float FILE. An ONNX or TFLite file needs only --float."
        )
    if (model_file or is_whole_model) and not is_real:
        raise InputError(
            f"{model_file or weights}: can be scored only beside a model that bittrue convert wrote, on float inputs. "
            "Give those, with --input-range real, or as --float the trained checkpoint of the chip's model."
        )

    if weights is None or is_whole_model:
        yield weights
    elif model_file:
        from bittrue.conversion.torch_model_file import float_model  # which needs torch

        target = inputs.model.target
        device = target if isinstance(target, Device) else MAX78000  # for any ai8x layers in the file
        with float_model(model_file, weights, arguments, provided(), device) as module:
            yield module
    elif is_real:
        raise InputError(f"{weights}: does not tell which model it is of. Add --float-model PLAIN.py[:factory].")
    else:
        yield load_trained(source, weights, inputs.model)


def as_float_module(model: "nn.Module | PathLike") -> "nn.Module":
    """A float ONNX or TFLite file as a torch module, or a copy of a module that is ready to be run on the CPU."""
    from bittrue.conversion import converter  # these need torch
    from bittrue.importer.modules import require_module
    from bittrue.layers.capture.deploy import private_copy

    if not isinstance(model, str | os.PathLike):
        require_module(model, "sensitivity")
        return private_copy(model)
    module = converter.open_file(model, converter.family_of(TFLITE_MICRO))
    if module.is_quantized:
        raise InputError(f"{model}: is quantized already. Give the float model that it was made from.")
    return module


@contextmanager
def named_float_module(weights: Path, model_file: str | None, arguments: Mapping[str, Any]) -> Iterator["nn.Module"]:
    """For the layers of a TFLite or quantized ONNX model to be compared with. The arguments are as above."""
    is_whole_model = weights.suffix.lower() == ".onnx" or names_tflite(weights)
    if is_whole_model and model_file:
        raise InputError(f"{weights}: is a whole model. Leave out --float-model.")
    if is_whole_model:
        yield as_float_module(weights)
    elif model_file:
        from bittrue.conversion.torch_model_file import float_model  # which needs torch

        with float_model(model_file, weights, arguments, provided(), MAX78000) as module:
            yield as_float_module(module)
    else:
        raise InputError(f"{weights}: does not tell which model it is of. Add --float-model PLAIN.py[:factory].")
