"""What ONNX and TFLite files have in common when they are run in place of a model.

A subclass reads the file and computes one batch. This base class checks that the file takes the model's inputs, pads
batches for a file whose batch size is fixed, and turns a runtime's failure into an error that names the file.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bittrue.files import BittrueError, InputError, brief, listing, place
from bittrue.files.values import MAX_TENSOR_VALUES, Array, Batch, Shape, check_size, split
from bittrue.graph.model import Interface, Run, Runner, join
from bittrue.graph.port_quantization import PortQuantization

Sizes = Sequence[int | None]  # a declared shape, batch axis included. None stands for a size that is left open


@dataclass(frozen=True)
class DeclaredInput:
    """What a file says about one of its inputs."""

    dtype: DTypeLike
    sizes: Sizes | None  # None if even the number of axes is left open

    @property
    def shape(self) -> Shape:
        """Without the batch axis, and with 0 for each open size."""
        sizes = self.sizes or ()
        return tuple(size or 0 for size in sizes[1:])

    @property
    def batch_size(self) -> int | None:
        return self.sizes[0] if self.sizes else None


def fits(sizes: Sizes, shape: Shape) -> bool:
    """Whether a tensor of these declared sizes can hold a batch of inputs of this shape."""
    if len(sizes) != len(shape) + 1:
        return False
    return all(size in (None, wanted) for size, wanted in zip(sizes[1:], shape))


def _require_fixed_shape(declared: DeclaredInput) -> None:
    if not (declared.shape and all(declared.shape)):
        raise InputError(
            "leaves the size of an input open, which bittrue's exports never do, so it cannot stand as a "
            "model. Export it again, or check it with bittrue compare MODEL --against FILE."
        )


def _require_signed(declared: DeclaredInput) -> None:
    dtype = np.dtype(declared.dtype)
    if dtype.kind not in "if":
        raise InputError(f"takes {dtype}, which cannot hold the chip's range -128..127.")


def _require_fit(declared: DeclaredInput, shape: Shape) -> None:
    if declared.sizes is not None and not fits(declared.sizes, shape):
        raise InputError(
            f"takes inputs of shape {tuple(declared.sizes[1:])}, and the model takes {shape}. Is it of this model?"
        )


def _with_zero_rows(batch: Batch, count: int) -> Batch:
    padded = []
    for values in batch:
        widths = [(0, count)] + [(0, 0)] * (values.ndim - 1)
        padded.append(np.pad(values, widths))
    return tuple(padded)


def _first_rows(run: Run, count: int) -> Run:
    outputs = [values[:count] for values in run.outputs]
    layers = {name: values[:count] for name, values in run.layers.items()}
    return Run(outputs, layers)


class FileRunner(Runner):
    """A subclass keeps its sessions in the cached properties `_output_session` and `_layer_session`."""

    runtime: str  # its name, for messages
    layers: dict[str, Any]  # by name, where the file has each layer that can be seen
    is_own_export = False  # whether the file has the labels that `bittrue export` writes
    carries_state = False  # from each input to the next. If not, each input starts from the initial state

    def __getstate__(self) -> dict[str, Any]:
        """Sessions cannot be copied, so a copy opens its own."""
        return {key: value for key, value in vars(self).items() if key not in ("_output_session", "_layer_session")}

    def restarted(self, sequence: bool) -> "FileRunner":
        if not self.has_state:
            return self
        fresh = copy.copy(self)
        fresh.carries_state = sequence
        return fresh

    def port_quantization(self) -> PortQuantization | None:
        """The scales and zero points that the file states for its inputs and outputs. None if it has no such entry."""
        raise NotImplementedError

    def compute(self, batch: Batch, layers: bool) -> Run:
        """Run one batch, which has the file's batch size if that is fixed."""
        raise NotImplementedError

    def adopt_inputs(
        self, declared: Sequence[DeclaredInput], interface: Interface | None, keeps_types: bool = False
    ) -> None:
        """Set the inputs' shapes and types, or refuse a file that does not take the inputs of `interface`.

        Without an interface, the file must declare its shapes in full. `keeps_types` then says that each input has the
        range of its own type, and not the chip's.
        """
        self.input_types = tuple(np.dtype(port.dtype).name for port in declared)
        self._fixed_batch_size = next((port.batch_size for port in declared if port.batch_size), 0)
        if interface is None:
            self.input_shapes = tuple(port.shape for port in declared)
            required_types = self.input_types if keeps_types else None
        else:
            self.input_shapes = interface.input_shapes
            required_types = interface.input_types
        with place(self.name):
            if required_types and required_types != self.input_types:
                raise InputError(
                    f"takes {listing(self.input_types)}, and the model {listing(required_types)}. Is it of this model?"
                )
            if len(declared) != len(self.input_shapes):
                raise InputError(
                    f"has {len(declared)} input(s), and the model has {len(self.input_shapes)}. Is it of this model?"
                )
            for port, shape in zip(declared, self.input_shapes):
                if interface is None:
                    _require_fixed_shape(port)
                check_size(shape)
                if not required_types:
                    _require_signed(port)
                _require_fit(port, shape)
            values_per_input = sum(map(math.prod, self.input_shapes))
            if self._fixed_batch_size * values_per_input > MAX_TENSOR_VALUES:
                raise InputError(f"its fixed batch size is past the limit of {MAX_TENSOR_VALUES} values.")

    def _run_piece(self, batch: Batch, layers: bool) -> Run:
        """Run at most as many inputs as the file's batch size, if that is fixed."""
        count = len(batch[0])
        padding = max(self._fixed_batch_size - count, 0)
        try:
            run = self.compute(_with_zero_rows(batch, padding) if padding else batch, layers)
        except BittrueError:
            raise
        except Exception as error:
            cause = f"{self.runtime} cannot run it on a batch of {count} ({brief(error)})"
            raise InputError(f"{self.name}: {cause}. Is it damaged, or has it what that runtime lacks?") from error
        for output in run.outputs:
            is_numeric = isinstance(output, np.ndarray) and output.dtype.kind in "biuf"
            if not is_numeric or (padding and not output.ndim):
                raise InputError(f"{self.name}: has an output that is no batch of numbers. Is it of this model?")
        return _first_rows(run, count) if padding else run

    def run(self, inputs: Sequence[Array], layers: bool = False) -> Run:
        pieces = split(tuple(inputs), self._fixed_batch_size or len(inputs[0]))
        return join([self._run_piece(piece, layers) for piece in pieces])
