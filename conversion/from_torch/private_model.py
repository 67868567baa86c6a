"""From the user's model to its nodes: a private copy is traced, rewritten for the target, and checked."""

from typing import Any

import torch
from torch import nn

from bittrue.conversion.from_torch import mixed
from bittrue.files import InputError, listing
from bittrue.layers.base import label
from bittrue.layers.capture import deploy

_OBSERVERS = frozenset(["ObserverBase", "FakeQuantizeBase"])  # by name, as torch.ao.quantization is on its way out


def private_float_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}, not a torch module. Give the float model, or its ONNX file."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("the model is TorchScript, whose calls cannot be followed. Give the torch.nn model instead.")
    if packed := [label(name) for name, module in model.named_modules() if hasattr(module, "_packed_params")]:
        raise InputError(f"{listing(packed)}: quantized by torch already. Give the float model that it was made from.")
    if lazy := [name for name, x in model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(x)]:
        raise InputError(f"{listing(lazy, 4)}: lazy, and without values yet. Load the trained weights first.")
    copy = deploy.private_copy(model)
    for parent in list(copy.modules()):
        for name, child in parent._modules.items():
            if _OBSERVERS & {kind.__name__ for kind in type(child).__mro__}:
                parent._modules[name] = nn.Identity()
    return mixed.with_plain_layers(copy)
