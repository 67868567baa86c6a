"""A copy of the user's torch model that can be traced, so that the model itself is left as it is."""

from typing import Any

import torch
from torch import nn

from bittrue.conversion.from_torch import exported, mixed
from bittrue.files import InputError, listing
from bittrue.layers.capture import deploy


def private_model(model: Any) -> nn.Module:
    """The copy is in evaluation mode, and has plain modules in the place of any chip layers."""
    _require_traceable(model)
    copy = deploy.private_copy(exported.with_plain_graphs(model))
    mixed.replace_chip_layers(copy)
    return copy


def _require_traceable(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}, not a torch module. Give the float model, or its ONNX file."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("the model is TorchScript, whose calls cannot be followed. Give the torch.nn model instead.")
    lazy = [name for name, value in model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(value)]
    if lazy:
        raise InputError(f"{listing(lazy, 4)}: lazy, and without values yet. Load the trained weights first.")
