"""A description's rolling buffer, as a state of the graph.

The buffer has the shape (channels, frames), with the oldest frame first, and it persists between inferences. A layer
with `buffer_shift: N` moves all but the oldest N frames to the front. One with `buffer_insert: N` overwrites the
newest N. A graph changes nothing in place, so each such write makes a new *version* of the buffer.
"""

import math

from bittrue.files import values
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import State, input_name
from bittrue.importer.description.building import CHECK_SIZES, DescriptionBuilder
from bittrue.importer.description.misfits import MisfitError
from bittrue.targets.max7800x.description import Layer


def _zeros(builder: DescriptionBuilder, shape: Shape) -> str:
    """They are made from the input, since no chip layer gives a constant. Golden sets have recorded these steps."""
    values.check_size(shape)
    flat_input = builder.flattened(input_name(0))
    copies = builder.add(ops.Take(0, (0,) * math.prod(shape)), [flat_input])
    zeros = builder.add(ops.Clamp(0, 0), [copies])
    return builder.reshaped(zeros, shape)


class RollingBuffer:
    def __init__(self, builder: DescriptionBuilder, channels: int, frames: int) -> None:
        self._builder = builder
        self._channels = channels
        self._frames = frames
        self.versions = [_zeros(builder, (channels, frames))]  # the tensors, oldest first

    @property
    def state(self) -> State:
        return State(self.versions[0], self.versions[-1])

    def _some_frames(self, start: int, stop: int) -> str:
        return self._builder.sliced(self.versions[-1], axis=1, indices=range(start, stop))

    def read(self, layer: Layer) -> str:
        """What a layer gets from the buffer. One that shifts gets only the frames that stay."""
        if layer.buffer_shift >= self._frames:
            raise MisfitError(layer, "buffer_shift", "it shifts every frame out of the buffer.", "Shift by less.")
        if layer.buffer_shift:
            return self._some_frames(layer.buffer_shift, self._frames)
        return self.versions[-1]

    def write(self, layer: Layer) -> None:
        """Put the result of a layer that shifts or inserts into the buffer."""
        count = layer.buffer_shift or layer.buffer_insert
        older_frames = self._frames - count
        written_shape = (self._channels, older_frames if layer.buffer_shift else count)
        shape = self._builder.shape_of(layer.label)
        if older_frames < 0 or (shape[0], math.prod(shape[1:])) != written_shape:
            buffer_shape = (self._channels, self._frames)
            cause = f"it puts out shape {shape}, and the buffer of {buffer_shape} takes {written_shape} from it."
            raise MisfitError(layer, "buffer_shift" if layer.buffer_shift else "buffer_insert", cause, CHECK_SIZES)

        written = self._builder.reshaped(layer.label, written_shape)
        if older_frames == 0:
            self.versions.append(written)
            return
        if layer.buffer_shift:  # the newest frames stay as they were, until an insert replaces them
            parts = [written, self._some_frames(older_frames, self._frames)]
        else:
            parts = [self._some_frames(0, older_frames), written]
        self.versions.append(self._builder.add(ops.Concat(1), parts))
