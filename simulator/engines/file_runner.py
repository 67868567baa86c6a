"""What ONNX and TFLite files have in common, when they are run in place of a model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bittrue.files import BittrueError, InputError, brief, listing, place
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Batch, Shape, check_size, split
from bittrue.graph.model import Interface, Run, Runner, join

Declared = Sequence[tuple[Any, Sequence[int | None] | None]]  # each input's type and sizes; None for what is left open


class FileRunner(Runner):
    """Without an interface to fit, a file has the shapes that it declares."""

    runtime: str
    layers: dict[str, Any]  # where the file has each layer that can be seen

    def __getstate__(self) -> dict[str, Any]:
        """Sessions cannot be copied. They are cached properties, so a copy opens its own."""
        return {key: x for key, x in vars(self).items() if key not in ("_whole", "_opened")}

    def accept(self, declared: Declared, interface: Interface | None, keeps_types: bool = False) -> None:
        own = tuple(tuple(size or 0 for size in (sizes or ())[1:]) for _, sizes in declared)
        shapes = self.input_shapes = interface.input_shapes if interface else own
        self._fixed_rows = next((sizes[0] for _, sizes in declared if sizes and sizes[0]), 0)
        self.input_types = tuple(np.dtype(dtype).name for dtype, _ in declared)
        wanted = interface.input_types if interface else self.input_types if keeps_types else None
        with place(self.name):
            if wanted and wanted != self.input_types:
                raise InputError(
                    f"takes {listing(self.input_types)}, and the model {listing(wanted)}. Is it of this model?"
                )
            if len(declared) != len(shapes):
                raise InputError(f"has {len(declared)} input(s), and the model has {len(shapes)}. Is it of this model?")
            for (dtype, sizes), shape in zip(declared, shapes):
                if interface is None and not (shape and all(shape)):
                    raise InputError(
                        "leaves the size of an input open, which bittrue's exports never do, so it cannot stand as a "
                        "model. Export it again, or check it with bittrue compare MODEL --against FILE."
                    )
                check_size(shape)
                if np.dtype(dtype).kind not in "if" and not wanted:
                    raise InputError(f"takes {np.dtype(dtype)}, which cannot hold the chip's range -128..127.")
                if sizes is not None and not fits(sizes, shape):
                    found = f"takes inputs of shape {tuple(sizes[1:])}"
                    raise InputError(f"{found}, and the model takes {shape}. Is it of this model?")
            if self._fixed_rows * sum(map(math.prod, shapes)) > MAX_TENSOR_VALUES:
                raise InputError(f"its fixed batch size is past the limit of {MAX_TENSOR_VALUES} values.")

    def compute(self, batch: Batch, layers: bool) -> Run:
        raise NotImplementedError

    def _piece(self, batch: Batch, layers: bool) -> Run:
        count, spare = len(batch[0]), max(self._fixed_rows - len(batch[0]), 0)
        try:
            run = self.compute(
                tuple(np.pad(x, [(0, spare), *[(0, 0)] * (x.ndim - 1)]) if spare else x for x in batch), layers
            )
        except BittrueError:
            raise
        except Exception as error:
            cause = f"{self.runtime} cannot run it on a batch of {count} ({brief(error)})"
            raise InputError(f"{self.name}: {cause}. Is it damaged, or has it what that runtime lacks?") from error
        if not all(isinstance(y, np.ndarray) and y.dtype.kind in "biuf" and (y.ndim or not spare) for y in run.outputs):
            raise InputError(f"{self.name}: has an output that is no batch of numbers. Is it of this model?")
        return Run([y[:count] for y in run.outputs], {k: y[:count] for k, y in run.layers.items()}) if spare else run

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        return join([self._piece(x, layers) for x in split(tuple(inputs), self._fixed_rows or len(inputs[0]))])


def fits(sizes: Sequence[int | None], shape: Shape) -> bool:
    return len(sizes) == len(shape) + 1 and all(size in (None, wanted) for size, wanted in zip(sizes[1:], shape))
