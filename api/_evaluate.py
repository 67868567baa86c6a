"""`bittrue.evaluate`."""

import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress import track

from bittrue._load import AnyModel, as_model
from bittrue.simulator.analysis import evaluation
from bittrue.simulator.engines.registry import open_engine


def evaluate(
    model: AnyModel,
    example: Any,
    batches: Iterable[Any],
    *,
    engine: str | None = None,
    progress: bool | None = None,
    split: bool = True,
) -> evaluation.Evaluation:
    """Top-1, top-5 and the confusion matrix of the first output, over any iterable of `(inputs, labels)`.

    `progress` shows a bar, by default on a terminal. Under `torch.distributed`, every process calls this with the
    same batches and gets the totals; with `split=False`, each brings its own part of the data instead.
    """
    opened = as_model(model, example)
    if sys.stderr.isatty() if progress is None else progress:
        batches = track(batches, "Evaluating", console=Console(stderr=True), transient=True)
    return evaluation.evaluate(opened, open_engine(opened, engine), batches, split)
