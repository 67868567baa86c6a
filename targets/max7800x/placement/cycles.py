"""The generator's estimate of a layer's clock cycles on the MAX78000, without loading and unloading.

The chip scans the padded input row by row. Reading a pixel takes a number of cycles that depends on the passes, the
operands and the pooling window. The first rows only fill the kernel's window, and each later row also writes a row of
the output. The constant terms are the generator's, so that the result equals its estimate exactly.
"""

from dataclasses import dataclass

from bittrue.targets.max7800x.placement.masks import LANES, by_quadrant, divide_up
from bittrue.targets.max7800x.placement.steps import Step
from bittrue.targets.max7800x.placement.weight_memory import WeightBlock, output_slots

START_UP_CYCLES = 1
CLOCK_HZ = 50_000_000
_LONG_FLATTEN_WORDS = 16  # flattening more than this takes one more cycle


@dataclass(frozen=True)
class _ReadCost:
    padding_pixel: int  # the cycles to read one
    data_pixel: int
    repeats: int  # how often each pixel is read


def layer_cycles(step: Step, weights: WeightBlock | None) -> int:
    """`weights` is None for a passthrough layer."""
    cycles = _passthrough_cycles(step) if weights is None else _convolution_cycles(step, weights)
    if step.layer.streaming:
        return divide_up(3 * cycles, 2)  # the generator guesses half as much again
    return cycles


def _read_cost(step: Step, passes: int) -> _ReadCost:
    area = step.pool.area
    if step.layer.pool_first:
        words = passes * step.operands
        return _ReadCost(padding_pixel=2 * words, data_pixel=words * (area + 1), repeats=1)
    return _ReadCost(padding_pixel=2 * passes, data_pixel=passes * (step.operands * area + 1), repeats=passes)


def _passthrough_cycles(step: Step) -> int:
    passes = 2 * step.input_passes - 1 if step.pool.area > 1 else step.input_passes
    # The quadrants work side by side, and each writes one word in a cycle.
    most_in_a_quadrant = max(part.bit_count() for part in by_quadrant(step.input_mask))
    writing = passes * divide_up(most_in_a_quadrant, LANES)
    rows, columns = step.pooled_size
    return rows * columns * (_read_cost(step, passes).data_pixel + writing)


def _convolution_cycles(step: Step, weights: WeightBlock) -> int:
    passes = step.input_passes
    cost = _read_cost(step, passes)
    rows, columns = step.pooled_size
    kernel_rows, kernel_columns = step.kernel
    padding_rows, padding_columns = step.padding
    output_columns = columns if step.layer.flatten else step.written_size[1]
    slots = 1 if step.is_depthwise else output_slots(weights.step)

    def filling_row(read_pixel: int) -> int:
        """The cycles of a row that writes nothing."""
        padding = 2 * padding_columns * (cost.padding_pixel + 1)
        return padding + cost.repeats * columns * (read_pixel + 1)

    def writing_row(read_pixel: int) -> int:
        padding = padding_columns * (2 * cost.padding_pixel + 1)
        before_first_output = (kernel_columns - 1 - padding_columns) * (read_pixel + 1)
        with_outputs = (output_columns - padding_columns) * read_pixel
        computing = passes * output_columns * slots
        if passes * slots == 1:
            computing += 1
        return padding + cost.repeats * (before_first_output + with_outputs) + computing

    filling_data_rows = kernel_rows - 1 - padding_rows
    cycles = padding_rows * filling_row(cost.padding_pixel)
    cycles += filling_data_rows * filling_row(cost.data_pixel)
    cycles += (rows - filling_data_rows) * writing_row(cost.data_pixel)
    cycles += padding_rows * writing_row(cost.padding_pixel)
    if not step.layer.pool_first:
        cycles += _edge_pixels(step) * weights.start  # the generator's estimate does depend on the weights' offset
    if step.layer.flatten and passes * rows * columns > _LONG_FLATTEN_WORDS:
        cycles += 1
    return cycles


def _edge_pixels(step: Step) -> int:
    """The output pixels that are written while padding is read: those of the last columns and the last rows."""
    rows, columns = step.pooled_size
    kernel_rows, kernel_columns = step.kernel
    padding_rows, padding_columns = step.padding
    in_last_columns = (rows + 2 * padding_rows - kernel_columns + 1) * padding_columns
    in_last_rows = (columns + 2 * padding_columns - kernel_rows + 1) * padding_rows
    return in_last_columns + in_last_rows - padding_rows * padding_columns
