"""What a model is compared with."""

from bittrue.graph.model import Model


def with_reference(model: Model) -> Model:
    """Its `simulate` is simulate mode for a chip, which needs torch, and the interpreter for standard int8."""
    if model.target.is_standard and model.has_graph:
        return model
    from bittrue.layers.capture.captured import with_module

    return with_module(model)
