"""A description's layers as the chip runs them, with the generator's defaults filled in."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.targets.max7800x.described import Described, Stored
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.devices import Capacity, device_of
from bittrue.targets.max7800x.placement.layout import LANES, Layout, passes, processors_for

_NO_POOLING = ops.Pool("max", (1, 1), (1, 1), (1, 1))
_MOST_TAPS = 9


def image(shape: Shape) -> Shape:
    """Channels, rows and columns."""
    return (*shape, 1, 1)[:3]


@dataclass(frozen=True)
class Fault:
    layer: Layer
    key: str  # the likeliest to blame
    cause: str
    remedy: str = ""  # if none is given, one is searched for
    others: tuple[int, ...] = ()  # the layers that are involved too
    word: int | None = None  # of data memory

    @property
    def line(self) -> int:
        return self.layer.line_of(self.key)


@dataclass(frozen=True)
class Step:
    layer: Layer
    shape: Shape  # of an operand, ahead of pooling
    result: Shape
    operands: int
    pool: ops.Pool  # on two axes
    op: ops.Weighted | None
    stored: Stored | None
    widened: bool  # from 1x1 to 3x3, for streaming
    mask: int
    out_mask: int
    in_offset: int
    out_offset: int

    @property
    def passes(self) -> int:
        return passes(self.shape[0])

    @property
    def out_passes(self) -> int:
        return passes(self.result[0])

    @property
    def pools(self) -> bool:
        return self.pool.area > 1 or max(self.pool.stride) > 1

    @property
    def is_depthwise(self) -> bool:
        return getattr(self.op, "groups", 1) > 1

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.op, ops.ConvTranspose)

    @property
    def is_wide(self) -> bool:
        return self.op is not None and self.op.rescale is None

    @property
    def has_bias(self) -> bool:
        return self.op is not None and bool(self.op.offsets.any())

    @cached_property
    def fold(self) -> int:
        """The length of the rows into which a dilated Conv1d's input is folded, or else 0."""
        op = self.op
        is_1d = isinstance(op, ops.Conv) and len(op.kernel) == 1
        return (
            op.dilation[0]
            if isinstance(op, ops.Conv) and is_1d and (op.kernel[0] - 1) * op.dilation[0] >= _MOST_TAPS
            else 0
        )

    @property
    def kernel(self) -> Shape:
        """This and the next four are as the hardware has them."""
        if self.fold or self.widened or self.is_transposed:
            return (3, 3)
        if not isinstance(self.op, ops.Conv):
            return (1, 1)
        return (*((taps - 1) * gap + 1 for taps, gap in zip(self.op.kernel, self.op.dilation)), 1)[:2]

    @property
    def padding(self) -> Shape:
        if self.fold or self.widened:
            return (1, 1)
        if isinstance(self.op, ops.ConvTranspose):
            return tuple(2 - pad for pad in self.op.padding)
        return (*(before for before, _ in self.op.padding), 0)[:2] if isinstance(self.op, ops.Conv) else (0, 0)

    @property
    def grid(self) -> Shape:
        return (-(-self.shape[1] // self.fold), self.fold) if self.fold else self.shape[1:]

    @property
    def pooled(self) -> Shape:
        """A transposed convolution's has its zeros put in."""
        sizes = self.pool.infer(ops.Value((1, *self.grid))).shape[1:]
        return tuple(2 * size for size in sizes) if self.is_transposed else sizes

    @property
    def out_grid(self) -> Shape:
        return self.grid if self.fold else self.result[1:]

    @property
    def skipped(self) -> int:
        """The pixels of junk that a folded kernel of 3 writes ahead of its output."""
        return self.fold if isinstance(self.op, ops.Conv) and self.op.kernel == (3,) else 0

    def read(self, operand: int = 0) -> Layout:
        step = self.passes * self.operands * ((self.layer.read_gap or 0) + 1)
        channels, pixels, start = self.shape[0], math.prod(self.shape[1:]), self.in_offset // 4 + operand
        kind = self.layer.data_format == "CHW"
        return Layout(self.mask, start, channels, pixels, step, self.operands, "chw" if kind else "hwc")

    def loaded(self, operand: int = 0) -> Layout:
        """Of the network's input, for the first layer."""
        return replace(self.read(operand), pixel_step=self.passes * self.operands)

    @property
    def output(self) -> Layout:
        step, pixels = ((self.layer.write_gap or 0) + 1) * (LANES if self.is_wide else 1), math.prod(self.result[1:])
        place = self.out_mask, self.out_offset // 4, self.result[0], pixels
        return Layout(*place, step * self.out_passes, step, "wide" if self.is_wide else "hwc")

    @property
    def written(self) -> Layout:
        """The output with any junk around it."""
        output = self.output
        return replace(output, start=output.start - self.skipped * output.pixel_step, pixels=math.prod(self.out_grid))


@dataclass(frozen=True)
class Network:
    model: Described
    description: Description  # the model's, or that with another placement

    @property
    def capacity(self) -> Capacity:
        capacity = device_of(self.model).capacity
        assert capacity
        return capacity

    @property
    def is_newer(self) -> bool:
        return self.capacity.memory.second_generation

    @cached_property
    def steps(self) -> list[Step]:
        return list(self._steps())

    @property
    def streaming(self) -> Sequence[Step]:
        return [step for step in self.steps if step.layer.streaming]

    @property
    def outputs(self) -> Sequence[Step]:
        return [step for step in self.steps if step.layer.output]

    @property
    def answered(self) -> Sequence[Step]:
        """The known answer covers the last layer even if that is no output."""
        return [step for step in self.steps if step.layer.output or step is self.steps[-1]]

    def _steps(self) -> Iterator[Step]:
        model, layers = self.model, self.description.layers
        values, before = model.graph.values, None
        for layer, stage, after in zip(layers, model.stages, (*layers[1:], None)):
            pool = next((x.op for x in stage.nodes if isinstance(x.op, ops.Pool)), _NO_POOLING)
            window, stride, dilation = ((*sizes, 1)[:2] for sizes in pool.sizes)
            pool = ops.Pool(pool.kind, window, stride, dilation)
            reads, op, result = model.reads[layer.index], stage.weighted, image(values[layer.label].shape)
            streams = layer.streaming or bool(before and before.streaming)
            widened = streams and isinstance(op, ops.Conv) and op.kernel == (1, 1)
            if after:
                out_mask = layer.output_processors or after.processors or 1
            else:
                out_mask = self.description.output_map or layer.output_processors or 2 ** processors_for(result[0]) - 1
            in_offset = ((before and before.out_offset) or 0) if layer.in_offset is None else layer.in_offset
            work = image(values[reads[0]].shape), result, len(reads), pool, op, model.stored.get(layer.index), widened
            yield Step(layer, *work, layer.processors or 1, out_mask, in_offset, layer.out_offset or 0)
            before = layer
