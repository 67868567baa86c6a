"""For the public functions whose model may be a file, with the arguments of `bittrue.load`, or a loaded object."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from bittrue.files import InputError, PathLike, muted, values
from bittrue.graph.model import Model, settled
from bittrue.importer.source import Source, kind_of
from bittrue.simulator.loading.objects import AnyModel, example_for
from bittrue.simulator.loading.sources import open_with_example


@dataclass(frozen=True)
class LoadArguments:
    """The arguments of `bittrue.load` that only a file takes."""

    checkpoint: PathLike | None = None
    device: str | int | None = None
    args: Mapping[str, Any] | None = None
    avg_pool_rounding: bool = False
    no_bias: Sequence[int] = ()

    def require_none(self) -> None:
        """A loaded model has settled all of them."""
        given = [name for name, value in vars(self).items() if value not in (None, False, (), [], {})]
        if given:
            raise InputError(
                f"{given[0]}= goes with a model that is named by its file, and this one is loaded already. "
                "Leave it out, or name the file."
            )


def has_weights(model: "AnyModel | PathLike", arguments: LoadArguments) -> bool:
    """False for a model file or a description that comes without a checkpoint."""
    if not isinstance(model, str | os.PathLike):
        return True
    source = Source(model, arguments.checkpoint)
    return source.checkpoint is not None or kind_of(source.model) == "export"


def loaded(model: Any, example: Any = None) -> Any:
    """The model itself, or the one in the folder or file that it names, which must hold its own weights."""
    if not isinstance(model, str | os.PathLike):
        return model
    source = Source(model, checkpoint=None)
    if source.checkpoint is None and kind_of(source.model) != "export":
        raise InputError(f"{model}: has no weights of its own. Give what bittrue.load returns for it and a checkpoint.")
    return open_with_example(source, example)


def open_file_or_object(
    model: "AnyModel | PathLike", example: Any, arguments: LoadArguments, *, trained: bool, to_run: bool
) -> Model:
    """Without `to_run`, the model is only to be looked at, and may break its device's limits."""
    if isinstance(example, str | os.PathLike):
        raise InputError(f"the example is a path, {example}. Give a batch of inputs, and a checkpoint as checkpoint=.")
    if isinstance(model, str | os.PathLike):
        source = Source(
            model,
            arguments.checkpoint,
            arguments.device,
            arguments.args or {},
            round_avg=arguments.avg_pool_rounding,
            enforce_limits=to_run,
            no_bias=tuple(arguments.no_bias),
        )
        return open_with_example(source, example)
    arguments.require_none()
    model = settled(model)
    if isinstance(model, Model):
        if example is not None:
            example_for(model, example)  # it must suit the model
        return model
    from bittrue.layers.capture.captured import capture

    shapes = values.shapes_of(example_for(model, example))
    with nullcontext() if trained else muted():  # capture warns of weights that were not trained with quantization
        return capture(model, shapes, to_run=to_run)
