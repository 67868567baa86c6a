"""Runs a model on input files, and streams its results into an `.npz` file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue.files import atomic_file
from bittrue.files.arrays import write_npz
from bittrue.files.output_kinds import RUN_RESULT_MARK
from bittrue.files.values import Array, Shape
from bittrue.graph.model import Runner
from bittrue.simulator.analysis.model_inputs import ModelInputs, Progress, without_progress

_MOST_ROWS = 64
_MOST_VALUES = 2**23  # that are held for one batch


@dataclass(frozen=True)
class WrittenRun:
    path: Path
    count: int  # of inputs
    engine: str
    shapes: dict[str, Shape]  # of the file's arrays, by name

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": str(self.path)}


def run_to_file(
    inputs: ModelInputs, engine: Runner, path: Path, layers: bool = False, progress: Progress = without_progress
) -> WrittenRun:
    """The arrays are named output0, output1, ... With `layers`, each layer's integers follow as layer/<name>."""
    rows = min(_MOST_ROWS, inputs.model.rows_within(_MOST_VALUES, every_layer=layers))

    def results() -> Iterator[dict[str, Array]]:
        for batch in progress(inputs.batches(rows), inputs.count, "Running"):
            run = engine.run(batch, layers)
            outputs = {f"output{index}": output for index, output in enumerate(run.outputs)}
            layer_outputs = {f"layer/{name}": output for name, output in run.layers.items()}
            yield outputs | layer_outputs

    with atomic_file(path) as stream:
        shapes = write_npz(stream, results(), comment=RUN_RESULT_MARK)
    return WrittenRun(path, inputs.count, engine.name, shapes)
