"""How many threads an engine takes, unless it is told."""

import os
import sys


def default_threads() -> int:
    """torch's number, without importing torch for it."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
