"""From the user's model to its nodes: a private copy is traced, rewritten for the target, and checked."""

from typing import Any

import torch
from torch import nn

from bittrue.conversion import fusing, glue_layers, reading_check
from bittrue.conversion.float_graph import Glue, Input, Network, Quantized
from bittrue.conversion.onnx.module import OnnxModel
from bittrue.conversion.reading import mixed, refusals, trace_reader, transposes
from bittrue.conversion.scaling import calibration
from bittrue.conversion.scaling.calibration import Calibration, Samples
from bittrue.conversion.standard.scales import noise_for
from bittrue.files import InputError, UnsupportedError, listing
from bittrue.graph.target import Target
from bittrue.layers.base import label
from bittrue.layers.capture import deploy
from bittrue.targets.max7800x.devices import Device

_OBSERVERS = frozenset(["ObserverBase", "FakeQuantizeBase"])  # by name, as torch.ao.quantization is on its way out


def private(model: Any) -> nn.Module:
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


def _traced(model: nn.Module, batches: Any, target: Target) -> tuple[Network, Calibration | None]:
    try:
        given = None if batches is None else calibration.gather(batches, model)
        example = None if given is None else given.samples
        if isinstance(model, OnnxModel):
            example = model.example(example)
            if model.is_quantized and isinstance(target, Device):
                model.drop_scales(calibration.some(example, 32))
        assert example is not None
        return trace_reader.read(model, calibration.some(example, 2), target), given
    except InputError as error:
        if problems := refusals.by_class(model, target):  # such a model takes indices or states, not batches of floats
            raise refusals.refuse(model, target, problems) from error
        raise


def read(model: nn.Module, batches: Any, target: Target) -> tuple[Network, Samples]:
    """The model's nodes, checked against it, and the inputs to measure on.

    Only a QDQ file can do without `batches`. Noise within its input ranges then takes their place.
    """
    network, given = _traced(model, batches, target)
    if isinstance(target, Device):
        transposes.take_into_inputs(network)
    fusing.fuse(network)
    if isinstance(target, Device):
        glue_layers.remove_glue(network, target)
    if all(isinstance(node, Input | Glue | Quantized) for node in network.nodes):
        raise UnsupportedError(
            f"{refusals.title(model)}: computes nothing that an integer layer could. Is it the right model?"
        )
    samples = noise_for(network) if given is None else given.samples
    calibration.require_variation(samples)
    reading_check.check_reading(model, network, samples)
    if given is not None and not isinstance(model, OnnxModel):  # a file declares its types
        reading_check.check_input_types(model, samples, given.dtypes)
    return network, samples
