"""Golden vectors: record what a network computes, and fail when one bit of that changes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bittrue.files import InputError, PathLike
from bittrue.files.outputs import Overwrite
from bittrue.importer.source import Source
from bittrue.simulator.golden import finding, operations
from bittrue.simulator.golden.report import GoldenReport, Recording
from bittrue.simulator.golden.vectors.count import require_count
from bittrue.simulator.loading.objects import AnyModel, as_model

__all__ = ["check", "record", "update"]


class _DefaultFalse(int):
    """A default of False that can be told from a False that the caller gave."""

    def __repr__(self) -> str:
        return "False"


_DEFAULT_FALSE: Any = _DefaultFalse()


def record(
    model: "AnyModel | PathLike",
    example: Any,
    folder: PathLike,
    *,
    checkpoint: PathLike | None = None,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = _DEFAULT_FALSE,
    vectors: int = 16,
    force: bool = False,
    c_header: PathLike | None = None,
    no_bias: Sequence[int] = (),
    sequence: bool | None = None,
    name: str | None = None,
) -> Recording:
    """Record a golden set from the inputs in `example` and from others that are chosen to find faults.

    `model` is a module, or a file with the arguments of `bittrue.load`. A set made from files names them, so that
    `check` can load them again; one made from a module needs that module passed to `check`. A module has its own
    `device` and `avg_pool_rounding`, which these must not contradict. `vectors` is at most 1,024. `force` replaces
    a set that is there, and a file in the place of the C header. The set of a sequence has as many more vectors
    as it takes to fill the state. `name` starts every symbol of the C header.
    """
    require_count(vectors)
    if avg_pool_rounding not in (False, True):
        raise InputError(f"avg_pool_rounding is {avg_pool_rounding!r}. Give True or False.")
    if isinstance(model, str | os.PathLike):
        source = Source(
            model, checkpoint, device, args or {}, bool(avg_pool_rounding), no_bias=tuple(no_bias), sequence=sequence
        )
        destination = operations.claim_destination(Path(folder), source, c_header, Overwrite(force), name)
        return operations.record_source(source, example, destination, vectors)
    if checkpoint is not None or args or no_bias:
        raise InputError("checkpoint and args go with a model file. For a module, load the weights into it first.")
    destination = operations.claim_destination(Path(folder), None, c_header, Overwrite(force), name)
    opened = as_model(model, example)
    if sequence and not opened.has_state:
        raise InputError("the model carries no state. Leave out sequence=, or give it to bittrue.load.")
    if sequence is not None:
        opened = opened.with_sequence(sequence)
    operations.require_agreement(opened, device, None if avg_pool_rounding is _DEFAULT_FALSE else avg_pool_rounding)
    return operations.record(opened, example, None, destination, vectors)


def check(
    *folders: PathLike,
    model: "AnyModel | None" = None,
    against: PathLike | None = None,
    outputs: PathLike | None = None,
    partial: bool = False,
    scaled: bool | None = None,
) -> GoldenReport:
    """Check the sets in and below these folders: against their sources, or `model`, a file, or a board's dump.

    The result is true only if nothing differs, and at least one set was checked against one of those. `partial`
    accepts a board's results for only some values. `scaled` says whether a dump includes the final scale; by default
    a dump of floats does, and one of integers does not. A set that is missing or damaged raises an error.
    """
    external = operations.ExternalResults(against, outputs, partial, scaled)
    return GoldenReport({folder: operations.check(folder, model, external) for folder in finding.find(folders)})


def update(*folders: PathLike, model: "AnyModel | None" = None, force: bool = False) -> GoldenReport:
    """Record the same inputs again, and write their C header again. One that was edited is replaced only with `force`.

    The result is the check against the old recording: it tells what changed.
    """
    return GoldenReport({folder: operations.update(folder, model, force) for folder in finding.find(folders)})
