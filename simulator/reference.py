"""What a model is compared with."""

from bittrue.files import UnsupportedError
from bittrue.graph.model import Model


def with_reference(model: Model) -> Model:
    """The model, ready for `simulate`: with torch layers if it has simulate mode, and otherwise for the interpreter."""
    if model.target.has_simulate_mode:
        from bittrue.layers.capture.captured import with_module  # this needs torch

        return with_module(model)
    if not model.has_graph:
        raise UnsupportedError(model.refusal)
    return model
