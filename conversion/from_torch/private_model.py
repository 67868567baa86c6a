"""A copy of the user's torch model that can be traced, so that the model itself is left as it is."""

from typing import Any

import torch
from torch import nn

from bittrue.conversion.from_torch import mixed
from bittrue.files import InputError, listing
from bittrue.layers.base import label
from bittrue.layers.capture import deploy

# These are known by name, because torch is dropping torch.ao.quantization, which defines them.
_OBSERVER_CLASSES = frozenset(["ObserverBase", "FakeQuantizeBase"])


def private_float_model(model: Any) -> nn.Module:
    """The copy has no observers or fake quantizers of torch's, and plain modules in the place of any chip layers."""
    _require_float_model(model)
    copy = deploy.private_copy(model)
    for parent in list(copy.modules()):
        for name, child in parent._modules.items():
            if any(base.__name__ in _OBSERVER_CLASSES for base in type(child).__mro__):
                parent._modules[name] = nn.Identity()
    mixed.replace_chip_layers(copy)
    return copy


def _require_float_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}, not a torch module. Give the float model, or its ONNX file."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("the model is TorchScript, whose calls cannot be followed. Give the torch.nn model instead.")
    packed = [label(name) for name, module in model.named_modules() if hasattr(module, "_packed_params")]
    if packed:
        raise InputError(f"{listing(packed)}: quantized by torch already. Give the float model that it was made from.")
    lazy = [name for name, value in model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(value)]
    if lazy:
        raise InputError(f"{listing(lazy, 4)}: lazy, and without values yet. Load the trained weights first.")
