"""Rounding the outputs of a model's layers, by family."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from bittrue.files import InputError, UnsupportedError, choose
from bittrue.precision.formats import Number
from bittrue.precision.quantizer import Quantizer

# A family is every layer that these files of torch.nn define, so it grows with torch.
FAMILIES = {
    "conv": [nn.modules.conv],
    "linear": [nn.modules.linear],
    "pool": [nn.modules.pooling],
    "pad": [nn.modules.padding],
    "activation": [nn.modules.activation],
    "normalization": [nn.modules.batchnorm, nn.modules.instancenorm, nn.modules.normalization],
    "dropout": [nn.modules.dropout],
    "loss": [nn.modules.loss],
}

HOOK = "_bittrue_rounding"  # the attribute in which a layer keeps its _OutputHook


class _OutputHook:
    """Rounds a layer's output. An object, because a closure cannot be pickled."""

    def __init__(self, layer: nn.Module, quantizer: Quantizer) -> None:
        self.quantizer = quantizer
        # Unpickling the handle reserves its id, which the next hook of a fresh process would otherwise take over.
        self.handle = layer.register_forward_hook(self, prepend=True)

    def __call__(self, layer: nn.Module, inputs: object, output: Any) -> Any:
        return self.quantizer.forward(output)


class LoweredLayer(nn.Sequential):
    """`nn.Sequential(layer, quantizer)` that can stand in for the layer: it has its arguments and its attributes."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer, quantizer = self
        output = layer(*args, **kwargs)
        return output if HOOK in vars(layer) else quantizer(output)  # `lower` has been here since

    def __getitem__(self, index: slice | int) -> Any:
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not vars(self).get("_modules"):  # copying and pickling are not the layer's
                raise
            return getattr(self[0], name)


def lower(
    model: nn.Module,
    layer_types: Iterable[str] = (),
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> nn.Module:
    """Round the output of every layer of the given types, in place, and return the model.

    The state dict keeps its keys. For a layer that was lowered before, the new formats replace the old.
    """
    quantizer = Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    layers = _chosen(model, layer_types)
    for layer in layers:
        _unhook(layer)
        setattr(layer, HOOK, _OutputHook(layer, copy.deepcopy(quantizer)))
    for module in list(model.modules()):
        if isinstance(module, LoweredLayer) and HOOK in vars(module[0]):
            module[1] = getattr(module[0], HOOK).quantizer
    if layers:
        _close_fast_paths(model)
    return model


def sequential_lower(
    model: nn.Module,
    layer_types: Iterable[str] = (),
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> nn.Module:
    """A copy in which every layer of the given types is `nn.Sequential(layer, Quantizer(...))`.

    For a layer that was lowered before, the new formats replace the old.
    """
    quantizer = Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    model = copy.deepcopy(model)
    wrappers = {}
    for layer in _chosen(model, layer_types):
        _unhook(layer)
        wrapper = wrappers[id(layer)] = LoweredLayer(layer, copy.deepcopy(quantizer))
        wrapper.training = wrapper[1].training = layer.training

    def replacement(module: nn.Module) -> nn.Module:
        return wrappers.get(id(module[0] if isinstance(module, LoweredLayer) else module), module)

    for parent in list(model.modules()):
        if not isinstance(parent, LoweredLayer):
            for name, child in parent._modules.items():  # named_children skips a layer's second name
                if child is not None:
                    parent._modules[name] = replacement(child)
    if wrappers:
        _close_fast_paths(model)
    return replacement(model)


def _chosen(model: nn.Module, layer_types: Iterable[str]) -> list[nn.Module]:
    """The model's layers of these types, each once."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is of type {type(model).__name__}. Give a torch.nn.Module.")
    if isinstance(layer_types, str) or not isinstance(layer_types, Iterable):
        layer_types = [layer_types]
    files = [file for name in layer_types for file in choose("layer type", name, FAMILIES)]
    # Identity is a placeholder for a layer that is not there.
    kinds = tuple(getattr(file, name) for file in files for name in file.__all__ if name != "Identity")
    return list({id(module): module for module in _walk(model, "model") if isinstance(module, kinds)}.values())


def _walk(module: nn.Module, path: str) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(f"{path}: the layers of a TorchScript module cannot be changed. Lower the original.")
    if not isinstance(module, ParametrizationList):  # what is in there computes weights, not a layer's output
        yield module
        for name, child in module.named_children():
            yield from _walk(child, f"{path}.{name}")


def _unhook(layer: nn.Module) -> None:
    if HOOK in vars(layer):
        vars(layer).pop(HOOK).handle.remove()


def _close_fast_paths(model: nn.Module) -> None:
    """In inference, torch's transformers run a fused kernel that never calls their layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # which only the choice of that kernel reads
