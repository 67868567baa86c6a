"""The little that bittrue needs of `torch.distributed`."""

import atexit
import os
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def _is_active() -> bool:
    return dist.is_available() and dist.is_initialized()


def _leave() -> None:
    if _is_active():
        dist.destroy_process_group()


def join_if_launched() -> None:
    """Under torchrun, join the other processes, unless the caller has done so."""
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    if launched and dist.is_available() and not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(_leave)


def position() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if _is_active() else (0, 1)


def from_every_rank(value: T) -> list[T]:
    """Each process's value, in the order of their ranks. All of them must call this."""
    values: list[Any] = [value] * position()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
