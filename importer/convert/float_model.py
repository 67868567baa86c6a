"""From the user's model to its nodes, which are then checked against it."""

from typing import Any

import torch
from torch import nn

from bittrue.files import InputError, UnsupportedError, brief, listing
from bittrue.graph.graph import Target
from bittrue.importer.convert import fusing, glue_layers
from bittrue.importer.convert.encoding import Decoding
from bittrue.importer.convert.float_graph import Glue, Input, Network, Quantized
from bittrue.importer.convert.onnx.module import OnnxModel
from bittrue.importer.convert.reading import mixed, refusals, trace_reader, transposes
from bittrue.importer.convert.scaling import calibration
from bittrue.importer.convert.scaling.calibration import Samples
from bittrue.layers.base import label
from bittrue.layers.capture import deploy
from bittrue.layers.capture.tracing import tensors_in
from bittrue.precision.noise import relative_noise
from bittrue.targets.max7800x.devices import Device

_OBSERVERS = frozenset(["ObserverBase", "FakeQuantizeBase"])  # by name, as torch.ao.quantization is on its way out
_MOST_MISREAD = 1e-6  # relative noise between the model and its nodes: far above float32's, far below a byte's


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


def read(model: nn.Module, batches: Any, target: Target) -> tuple[Network, Samples | None]:
    """Only an ONNX file, which has its inputs' shapes, can do without batches."""
    try:
        samples = None if batches is None else calibration.gather(batches, model)
        example = model.example(samples) if isinstance(model, OnnxModel) else samples
        assert example is not None
        if isinstance(model, OnnxModel) and model.is_quantized and not target.is_standard:
            model.drop_scales(calibration.some(example, 32))
        network = trace_reader.read(model, calibration.some(example, 2), target)
    except InputError as error:
        if problems := refusals.by_class(model, target):  # such a model takes indices or states, not batches of floats
            raise refusals.refuse(model, target, problems) from error
        raise
    if isinstance(target, Device):
        transposes.take_into_inputs(network)
    fusing.fuse(network)
    if isinstance(target, Device):
        glue_layers.remove_glue(network, target)
    if all(isinstance(node, Input | Glue | Quantized) for node in network.nodes):
        raise UnsupportedError(
            f"{refusals.title(model)}: computes nothing that an integer layer could. Is it the right model?"
        )
    return network, samples


def check_reading(model: nn.Module, network: Network, samples: Samples) -> None:
    """The nodes must compute what the model does, on other inputs and at another batch size than were traced."""
    batch = calibration.some(samples, 5)
    try:
        expected = tensors_in(model(*(x.clone() for x in batch)))
    except Exception as error:
        raise InputError(
            f"{refusals.title(model)}.forward fails on a batch of {len(batch[0])}: {brief(error)}\n"
            "Make it take any batch size."
        ) from error
    for index, (output, found) in enumerate(zip(network.outputs, network.run(batch))):
        found, wanted = Decoding(1.0, 1, output.host)(found), expected[index]
        if not wanted.is_floating_point():
            continue  # indices, which a tie may tip
        if found.shape != wanted.shape or relative_noise(wanted, found) > _MOST_MISREAD:
            raise UnsupportedError(
                f"{refusals.title(model)}: output {index} is not what the calls seen in forward compute. Does it keep "
                "state, draw random numbers, or depend on the batch size? Make it a function of each input alone."
            )
