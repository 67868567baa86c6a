"""The check that a caller has given a torch module, where nothing else will do."""

from torch import nn

from bittrue.files import InputError
from bittrue.graph.model import Model, settled

FACTORY_NAME = "_bittrue_factory"  # the attribute in which a loaded module keeps the name of its factory


def require_module(model: object, function: str) -> None:
    """`bittrue.load` gives no module for an int8 or exported file, which is easily taken for one."""
    model = settled(model)  # a trainable model is a torch module, but no float one
    if isinstance(model, nn.Module):
        return
    if isinstance(model, Model):
        raise InputError(
            f"{function}: the model is quantized already, for {model.target.name}, and has no float weights. "
            "Give the torch module that it was made from."
        )
    raise InputError(f"{function}: the model is a {type(model).__name__}, not a torch module. Give the module itself.")
