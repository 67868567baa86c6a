"""Everything that differs from one chip to the next, as one table for each.

A `Device` has the limits on single operations. Its `Capacity` has those on a whole network, and that one's `Memory` has
the addresses and register sizes. The AI84 has no capacity table, so only its operations are checked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from bittrue.files import UnsupportedError, choose
from bittrue.graph.model import Model
from bittrue.graph.target import Target

KIB = 1024
WIDTHS = (1, 2, 4, 8)  # the bits that a weight can have


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Where things lie on a chip, and what its registers allow. `placement/masks.py` explains the terms."""

    address: int  # of the first instance of data memory, on the bus
    quadrant_step: int  # the bytes on the bus from one quadrant to the next
    instance_step: int  # the bytes on the bus from one instance to the next, within a quadrant
    weight_words: int  # the 9-byte words of weight memory that each processor has
    first_weight_words: int  # the same for the first processor of each quadrant, which may have more
    most_write_stride: int  # the most words from one output pixel to the next
    # The first value that each of the registers for streaming cannot hold.
    start_delay_limit: int
    row_delay_limit: int
    line_buffer_limit: int
    fifo_words_limit: int
    second_generation: bool = False  # whether the generator applies its rules for the MAX78002


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The most that a whole network may ask of a chip."""

    layers: int
    channels: int  # of a layer's input or output
    biased_channels: int  # the output channels of a layer that has a bias
    side: int  # the rows, or the columns, of a tensor
    weight_bytes: int  # of all layers together
    bias_values: int  # of all layers together
    tensor_words: int  # the 32-bit words in one instance of data memory
    input_words: int  # the pixels of an input that is loaded as CHW, four to a word
    conv1d_dilation: int
    memory: Memory
    manual: Mapping[str, int] = field(default_factory=dict)  # the vendor's manual's limits, where they are higher
    streaming_layers: int = 8
    flatten_pixels: int = 256
    flatten_values: int = 16384
    linear_features: int = 1024


@dataclass(frozen=True, kw_only=True)
class Device(Target):
    """The one table of limits, which the constructors, conversion and `inspect` all read."""

    has_simulate_mode: bool = True
    channel_axis: int = 0
    number: int  # of the die, as in AI85
    capacity: Capacity | None
    # These four are constants of the ai8x interface. Training also clamps and rounds wide outputs by the last two.
    weight_inputs: int = 256
    weight_depth: int = 768
    accumulator_bits: int = 30
    wide_resolution_bits: int = 15
    # What its operations may be.
    pool_windows: Mapping[str, Sequence[int]]  # the allowed sizes, for "Max" and for "Avg"
    pool_strides: Mapping[str, Sequence[int]]
    pool_dilation: int = 1  # the most
    conv2d_kernels: Sequence[int] = (1, 3)
    conv2d_paddings: Sequence[int] = range(3)
    conv1d_kernels: Sequence[int] = range(1, 10)
    folded_taps: int = 3  # the most taps of a 1D kernel whose dilation makes it longer than any of those
    conv1d_paddings: Sequence[int] = range(3)
    conv1d_stride: int = 1  # the one that is allowed besides 1
    padded_conv1d_channels: int | None = None  # the most input channels of a Conv1d with padding, if that is limited
    activations: Sequence[str | None] = (None, "ReLU", "Abs")
    # Whether it has each of these features.
    linear: bool = True
    transposed: bool = True
    depthwise: bool = False
    binary_weights: bool = False
    rounded_average: bool = True
    # The constructors are as lenient as the ai8x interface's: without pooling they take strides that no chip has.
    constructor_strides: Sequence[int] = (1, 2, 3)

    def dilates(self, taps: int, dilation: int, padding: int) -> bool:
        """Whether a 1D kernel can be written out with zeros, or else folded into a 2D one."""
        taps_with_zeros = (taps - 1) * dilation + 1
        can_be_folded = taps <= self.folded_taps and not padding
        return taps_with_zeros <= max(self.conv1d_kernels) or can_be_folded

    def beyond_generator(self, limit: str) -> str:
        """A sentence to add to a remedy, where the vendor's manual promises more."""
        most = self.capacity.manual.get(limit) if self.capacity else None
        return f" The vendor's manual allows {most:,}, but its generator refuses that." if most else ""

    @property
    def wide_limit(self) -> float:
        """Where a wide output saturates in training."""
        return 2.0 ** (self.accumulator_bits - 15)


MAX78000 = Device(
    name="MAX78000",
    number=85,
    pool_windows=dict.fromkeys(("Max", "Avg"), range(1, 17)),
    pool_strides=dict.fromkeys(("Max", "Avg"), range(1, 17)),
    capacity=Capacity(
        layers=32,
        channels=1024,
        biased_channels=512,
        side=1023,
        weight_bytes=432 * KIB,
        bias_values=2048,
        tensor_words=8192,
        input_words=32768,
        conv1d_dilation=1023,
        memory=Memory(
            address=0x50400000,
            quadrant_step=0x400000,
            instance_step=0x8000,
            weight_words=768,
            first_weight_words=768,
            most_write_stride=16,
            start_delay_limit=2**14,
            row_delay_limit=2**12,
            line_buffer_limit=2**12,
            fifo_words_limit=2**20,
        ),
    ),
)
MAX78002 = replace(
    MAX78000,
    name="MAX78002",
    number=87,
    capacity=Capacity(
        layers=128,
        channels=1024,
        biased_channels=1024,
        side=2047,
        weight_bytes=2340 * KIB,
        bias_values=8192,
        tensor_words=20480,
        input_words=81920,
        conv1d_dilation=2047,
        memory=Memory(
            address=0x51800000,
            quadrant_step=0x1000000,
            instance_step=0x20000,
            weight_words=4096,
            first_weight_words=5120,
            most_write_stride=256,
            start_delay_limit=2**15,
            row_delay_limit=2**14,
            line_buffer_limit=2**14,
            fifo_words_limit=2**22,
            second_generation=True,
        ),
        manual={"channels": 2048, "dilation": 16},
    ),
    weight_depth=5120,
    pool_dilation=16,
    padded_conv1d_channels=64,
    depthwise=True,
    binary_weights=True,
)
AI84 = Device(
    name="AI84",
    number=84,
    capacity=None,
    weight_inputs=64,
    weight_depth=128,
    accumulator_bits=8,
    wide_resolution_bits=8,
    pool_windows={"Max": range(2, 17, 2), "Avg": (2, 4)},
    pool_strides={"Max": range(1, 17), "Avg": range(1, 5)},
    conv2d_kernels=(3,),
    conv1d_kernels=(9,),
    conv1d_paddings=(0, 3, 6),
    conv1d_stride=3,
    activations=(None, "ReLU"),
    linear=False,
    transposed=False,
    rounded_average=False,
)
DEVICES = (MAX78000, MAX78002, AI84)


def find_device(name: str | int) -> Device:
    """The device with this part number (`MAX78000`) or die number (`85`, `AI85`)."""
    by_die = {f"{prefix}{device.number}": device for device in DEVICES for prefix in ("", "AI")}
    return by_die.get(str(name).upper()) or choose("device", name, {device.name: device for device in DEVICES})


def device_of(model: Model) -> Device:
    if not isinstance(model.target, Device):
        raise UnsupportedError(f"the model is for {model.target.name}, and this is only for the MAX7800x.")
    return model.target
