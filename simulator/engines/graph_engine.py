"""Running a batch a piece at a time, so that the work stays in the cache and can be shared among threads."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from bittrue.graph.ops import Shape
from bittrue.layers.capture.running import Arrays


def in_pieces(
    compute: Callable[[int, int], Arrays],
    count: int,
    rows: int,
    results: Sequence[tuple[Shape, DTypeLike]],
    threads: int = 1,
) -> Arrays:
    """`compute(start, stop)` gives the results for those of `count` inputs. They are gathered in these types."""
    gathered = [np.empty((count, *shape), dtype) for shape, dtype in results]
    starts = iter(range(0, count, rows))
    failures: list[BaseException] = []

    def work() -> None:
        try:
            for start in starts:
                if failures:
                    return
                for whole, piece in zip(gathered, compute(start, start + rows), strict=True):
                    whole[start : start + rows] = piece
        except BaseException as error:  # Ctrl-C too must stop the other threads
            failures.append(error)

    helpers = [threading.Thread(target=work) for _ in range(min(threads, -(-count // rows)) - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return gathered
