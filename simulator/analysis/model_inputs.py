"""Input files as a model takes them. Every command reads its data through `ModelInputs`.

Data is either *encoded*, that is, the model's own integers in its own layout, or *real*. A converted model's real data
is its float model's, and goes through `encode`. Any other standard int8 model's is quantized with its input's scale.
`encoded_or_real.py` decides which of the two a file holds.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bittrue.files import InputError, place, values
from bittrue.files.labels import Labels
from bittrue.files.samples import InputFiles, Shapes
from bittrue.files.values import Array, Batch
from bittrue.graph import interpreter, ops
from bittrue.graph.coding import Coding
from bittrue.graph.model import Model

# Passes batches on, and may show a progress bar. It is also given the number of inputs and a title.
Progress = Callable[[Iterable[Batch], int, str], Iterator[Batch]]


def without_progress(batches: Iterable[Batch], total: int, title: str) -> Iterator[Batch]:
    return iter(batches)


@dataclass(frozen=True)
class ModelInputs:
    """Input files, together with the decision on how they are read."""

    files: InputFiles
    model: Model
    shapes: Shapes  # of one input in the files
    coding: Coding | None = None  # set if the data is real, and goes through this `encode`

    @property
    def count(self) -> int:
        return self.files.count(self.shapes)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """The data as the model takes it, up to `rows` inputs at a time."""
        if self.coding is None:
            for stored in self.files.raw_batches(self.shapes, rows):
                yield tuple(self._to_input_type(index, array) for index, array in enumerate(stored))
        else:
            for real in self.real_batches(rows):
                yield self._encode(self.coding, real)

    def real_batches(self, rows: int | None = None) -> Iterator[Batch]:
        """Real data as the float model takes it."""
        for stored in self.files.raw_batches(self.shapes, rows):
            yield tuple(self._to_real(index, array) for index, array in enumerate(stored))

    def _to_real(self, index: int, stored: Array) -> Array:
        if self.coding is None or self.coding.encoding is None:
            return stored
        encoding = self.coding.encoding.inputs[index]
        is_said_to_be_readings = self.files.input_range in ("sensor", "uint8") and encoding.sensor is not None
        with place(self.files.arrays[index]):
            return encoding.real(stored) if is_said_to_be_readings else encoding.as_real(stored)

    def _encode(self, coding: Coding, stored: Batch) -> Batch:
        with place(self.files.arrays[0]):
            encoded = coding.encoded(coding.floats(stored))
            batch = values.as_batch(encoded, self.model.input_shapes, self.model.input_types)
        return tuple(np.ascontiguousarray(array) for array in batch)

    def _to_input_type(self, index: int, stored: Array) -> Array:
        """Convert a batch for the model's input number `index`, as `--input-range` says."""
        input_range = self.files.input_range
        with place(self.files.arrays[index]):
            if input_range == "real":
                return quantize_input(self.model, index, stored)
            if not self.model.input_types:
                return self.files.to_chip(stored)
            dtype = self.model.input_types[index]
            if input_range in (None, "chip"):
                return values.to_type(stored, dtype)
            if dtype != "int8":
                raise InputError(f"the model takes {dtype}. Give that, or real values with --input-range real.")
            return values.to_chip(stored, input_range)

    def label_batches(self, labels: Labels, several: bool) -> Iterator[Array | tuple[Array, ...]]:
        """The labels for each of `batches()`. With `several`, they are a tuple if the file has label0, label1, ..."""
        first, *others = labels.arrays
        if not several and others and first.is_batch:  # a loader also makes such parts of a list, such as a one-hot one
            raise InputError(
                f"{first}: gives labels of {len(labels.arrays)} parts, and the metric takes one. Give one array."
            )
        if not several:
            labels = replace(labels, arrays=[first])
        labels.require_count(self.count)
        return labels.batches(self.files.rows(self.shapes))


def quantize_input(model: Model, index: int, real: Array) -> Array:
    """Quantize real values with the scale and zero point of the model's input number `index`."""
    if not model.input_types:
        raise InputError(
            "--input-range real is for a TFLite or ONNX model or a converted one, whose input has a scale. "
            "Use unit or normalize."
        )
    dtype = model.input_types[index]
    if dtype == "float32":
        return values.to_type(real, dtype)
    port = list(model.graph.inputs.values())[index]  # a file without a graph has no scales, and is refused here
    if port.scale is None:
        raise InputError(f"the model's input{index} has no scale to quantize real values with. Give it {dtype}.")
    if model.target.quantizes_ties_to_even:
        op = ops.Quantize(port.scale, port.zero_point, dtype=dtype, ties_to_even=True)
        return interpreter.evaluate(op, values.to_type(real, "float32")).astype(dtype)
    return values.quantize(real, port.scale, port.zero_point, dtype)
