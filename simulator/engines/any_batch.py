"""Run an engine on a batch as a user gives it: of any type of array, and possibly empty."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bittrue.files import values
from bittrue.graph.model import Run, Runner


def run_any_batch(engine: Runner, shapes: Sequence[values.Shape], inputs: Any, *, layers: bool) -> Run:
    """`shapes` are those of the model's inputs."""
    arrays = values.as_shaped(inputs, shapes)
    if len(arrays[0]):
        return engine.run(arrays, layers)
    # An engine needs a row, so one of zeros gives the results' shapes and types. It runs on a restarted engine,
    # which leaves the states of a sequence as they are.
    zeros = [np.zeros((1, *shape), np.int8) for shape in shapes]
    run = engine.restarted(sequence=False).run(zeros, layers)
    outputs = [output[:0] for output in run.outputs]
    return Run(outputs, {name: tensor[:0] for name, tensor in run.layers.items()})
