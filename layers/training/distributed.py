"""The little that bittrue needs of `torch.distributed`."""

import atexit
import os
import sys
import time
from typing import Any, TypeVar

T = TypeVar("T")


def _group() -> Any:
    """`torch.distributed`, if this process is one of several. Otherwise torch is not even imported."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def _leave() -> None:
    if dist := _group():
        # torch 2.3 holds the GIL while it joins gloo's threads, and they need that to free the last exchange's tensors.
        time.sleep(0.1)
        dist.destroy_process_group()


def join_if_launched() -> None:
    """Under torchrun, join the other processes, unless the caller has done so."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys() and not _group():
        import torch.distributed as dist

        if dist.is_available():
            dist.init_process_group("gloo")
            atexit.register(_leave)


def position() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if (dist := _group()) else (0, 1)


def from_every_rank(value: T) -> list[T]:
    """Each process's value, in the order of their ranks. All of them must call this."""
    values: list[Any] = [value] * position()[1]
    if len(values) > 1:
        _group().all_gather_object(values, value)
    return values
