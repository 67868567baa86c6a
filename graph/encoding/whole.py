"""The encoding of a whole model."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from bittrue.files import InputError, brief, values
from bittrue.files.values import Array, Arrays, Shape
from bittrue.graph.encoding import stored
from bittrue.graph.encoding.layout import Reshape
from bittrue.graph.encoding.ports import InputEncoding, OutputDecoding, Ties
from bittrue.graph.graph import Graph


def _is_same_but_for_reshape(first: Shape, second: Shape) -> bool:
    """Whether they differ only in axes of size 1, or one is the other flattened."""
    first_sizes = [size for size in first if size != 1]
    second_sizes = [size for size in second if size != 1]
    return first_sizes == second_sizes or [math.prod(first)] == second_sizes or first_sizes == [math.prod(second)]


@dataclass(frozen=True)
class Encoding:
    """How real data becomes each of a model's inputs, and how each of its outputs becomes real again."""

    inputs: tuple[InputEncoding, ...]
    outputs: tuple[OutputDecoding, ...]  # empty if nothing tells how the outputs are decoded, as after an edit

    @classmethod
    def of_ports(cls, graph: Graph, ties: Ties) -> Self:
        """What the scales of a graph's inputs and outputs say. A port without a scale takes its values as they are."""
        inputs = [
            InputEncoding(value.shape, value.scale, zero_point=value.zero_point, ties=ties, dtype=value.dtype)
            if value.dtype != "float32"
            else InputEncoding(value.shape, scale=None, dtype=value.dtype)
            for value in graph.inputs.values()
        ]
        outputs = [
            OutputDecoding(value.shape, value.scale, value.zero_point)
            if value.dtype != "float32"
            else OutputDecoding(value.shape, scale=None)
            for value in (graph.values[output.tensor] for output in graph.outputs)
        ]
        return cls(tuple(inputs), tuple(outputs))

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Of the float model's inputs."""
        return tuple(encoding.shape for encoding in self.inputs)

    @property
    def encoded_shapes(self) -> tuple[Shape, ...]:
        """Of the integer model's inputs."""
        return tuple(encoding.encoded_shape for encoding in self.inputs)

    def fitted_to(self, input_shapes: Sequence[Shape], output_shapes: Sequence[Shape]) -> Self | None:
        """For a form of the model whose ports have these shapes. None if it takes other inputs.

        A network description may have further axes of size 1, or a flattened input.
        """
        if list(map(math.prod, input_shapes)) != list(map(math.prod, self.encoded_shapes)):
            return None
        inputs = []
        for encoding, shape in zip(self.inputs, input_shapes):
            if encoding.encoded_shape == shape:
                inputs.append(encoding)
            elif _is_same_but_for_reshape(encoding.encoded_shape, shape):
                inputs.append(replace(encoding, layout=(*encoding.layout, Reshape(shape))))
            else:
                return None
        outputs = []
        for decoding, shape in zip(self.outputs, output_shapes):
            if decoding.shape == shape:
                outputs.append(decoding)
            elif _is_same_but_for_reshape(decoding.shape, shape):
                outputs.append(replace(decoding, shape=shape, layout=(Reshape(decoding.shape), *decoding.layout)))
        suits_outputs = len(outputs) == len(self.outputs) == len(output_shapes)
        return replace(self, inputs=tuple(inputs), outputs=tuple(outputs) if suits_outputs else ())

    def without_host(self) -> Self:
        """The same encoding, but its `decode` stops ahead of the calls that are left to the host."""
        return replace(self, outputs=tuple(decoding.without_host() for decoding in self.outputs))

    def encode(self, *inputs: Any) -> Any:
        """A batch of the float model's input as the model takes it. A tuple stands for several, and gives a tuple."""
        encoded = tuple(encoding(batch) for encoding, batch in zip(self.inputs, self._batches(inputs)))
        return encoded[0] if len(encoded) == 1 else encoded

    def real(self, *readings: Any) -> Any:
        """A batch of the sensor's integers, such as pixels, as the float model's input. Tuples are as in `encode`."""
        real = tuple(encoding.real(batch) for encoding, batch in zip(self.inputs, self._batches(readings)))
        return real[0] if len(real) == 1 else real

    def _batches(self, arguments: tuple[Any, ...]) -> Arrays:
        given = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple) else arguments
        return values.as_shaped(given, self.shapes)

    def decode(self, outputs: Any) -> list[Array]:
        """The list that `Simulator.run` returns, as the float model's outputs."""
        return [decoding(output) for decoding, output in zip(self.outputs, self.as_list(outputs))]

    def as_list(self, outputs: Any) -> list[Any]:
        """A batch for each output. That of a model with one output may come without a list."""
        if not self.outputs:
            raise InputError(
                "the model's outputs are not those that its encoding was written for, or its decode was edited, so "
                "they cannot be decoded here. Name the folder that bittrue convert wrote as the model."
            )
        listed = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        if len(listed) != len(self.outputs):
            raise InputError(
                f"the model has {len(self.outputs)} output(s), and {len(listed)} were given. "
                "Give the list that Simulator.run returns."
            )
        return listed

    def to_json(self) -> dict[str, Any]:
        return {
            "version": stored.VERSION,
            "inputs": [stored.store_input(encoding) for encoding in self.inputs],
            "outputs": [stored.store_output(decoding) for decoding in self.outputs],
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any] | str | bytes) -> Self:
        """From what `to_json` returns, or from the JSON text of that."""
        try:
            entries = json.loads(content) if isinstance(content, str | bytes) else content
            if entries["version"] != stored.VERSION:
                raise InputError(
                    f"its encoding has version {entries['version']}, and this release reads {stored.VERSION}. "
                    "Upgrade bittrue."
                )
            inputs = tuple(map(stored.read_input, entries["inputs"]))
            return cls(inputs, tuple(map(stored.read_output, entries["outputs"])))
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else brief(error)
            raise InputError(
                f"its encoding is not valid: {cause}. Undo any edit of it, or convert the model again."
            ) from error

    def to_text(self) -> str:
        """As one line of JSON."""
        return json.dumps(self.to_json(), separators=(",", ":"))
