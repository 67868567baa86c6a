"""The C statements that fill an array as a `Selection` says."""

from collections.abc import Callable

import numpy as np

from bittrue.exporter.firmware.loops import for_each_row
from bittrue.exporter.firmware.selection import Copies, Selection
from bittrue.files.values import Array

# Gives the C expression of a value, from its source and the C expressions of its position and, if asked for, channel.
Read = Callable[..., str]


def _constant_statements(selection: Selection, target: str, offset: int, literal: Callable[[int], str]) -> list[str]:
    statements = []
    for rank, (constant, destinations) in enumerate(selection.constants().items()):
        if rank == 0:  # one plain loop over the whole array. The statements after it overwrite the rest.
            destinations = np.arange(selection.size)
        statement = f"{target}[{{}}] = {literal(constant)};"
        statements.append(for_each_row([destinations + offset], statement.format))
    return statements


def _copy_statements(copies: Copies, target: str, offset: int, read: Read, channels: Array | None) -> str:
    source = copies.source
    columns = [copies.destinations + offset, copies.positions]
    if channels is not None:
        columns.append(channels[copies.positions])
    return for_each_row(columns, lambda destination, *indices: f"{target}[{destination}] = {read(source, *indices)};")


def assignments(
    selection: Selection,
    target: str,
    read: Read,
    *,
    literal: Callable[[int], str] = str,
    offset: int = 0,
    channels: Array | None = None,
) -> str:
    """Fill `target` from `offset` on. `literal` writes a constant, and `channels` has the channel of each position."""
    statements = _constant_statements(selection, target, offset, literal)
    statements += [_copy_statements(copies, target, offset, read, channels) for copies in selection.copies()]
    return "\n".join(statements)
