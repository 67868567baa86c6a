"""The data model of a description: the YAML file that tells the vendor's generator which layers the chip runs.

The layers are in the order in which they run, and refer to each other by index. `description_file` reads the file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bittrue.files import InputError
from bittrue.files.values import Shape

# In `in_sequences`, beside the indices of layers.
INPUT = -1  # the network's input
BUFFER = -2  # the rolling buffer

Written = Mapping[str, tuple[Any, Any]]  # by a key's main spelling: the key and the value as the file has them


@dataclass(frozen=True)
class Layer:
    """One entry of `layers`, with a field for each key. Sizes are as written: one number, or one for each axis."""

    index: int
    line: int
    lines: Mapping[str, int]  # the line of each key that it has
    written: Written = field(compare=False)
    name: str | None = None
    in_sequences: tuple[int, ...] = ()
    operation: str = "conv2d"  # "none" if it has no weights
    kernel_size: Shape | None = None
    pad: Shape | None = None
    output_pad: Shape | None = None
    stride: Shape | None = None
    dilation: Shape = (1,)
    groups: int = 1
    activate: str | None = None
    max_pool: Shape | None = None
    avg_pool: Shape | None = None
    pool_stride: Shape = (1,)
    pool_dilation: Shape = (1,)
    eltwise: Literal["add", "sub", "xor", "or"] | None = None
    operands: int = 2
    pool_first: bool = True
    flatten: bool = False
    in_dim: Shape | None = None
    in_channels: int | None = None
    out_channels: int | None = None
    in_crop: Shape = (0, 0)
    output_width: int = 8
    output_shift: int | None = None
    quantization: int | Literal["binary"] | None = None
    output: bool = False
    weight_source: int | None = None
    streaming: bool = False
    data_format: str = "HWC"
    processors: int | None = None
    output_processors: int | None = None
    in_offset: int | None = None
    out_offset: int | None = None
    write_gap: int | None = None
    read_gap: int | None = None
    bias_group: tuple[int, ...] | None = None
    calcx4: bool = False
    readahead: bool = False
    tcalc: bool = False
    buffer_shift: int = 0
    buffer_insert: int = 0

    @property
    def label(self) -> str:
        return self.name or str(self.index)

    @property
    def has_weights(self) -> bool:
        return self.operation != "none"

    def line_of(self, *wanted: str) -> int:
        """The line of the first of these keys that the layer has, or else the layer's own."""
        return next((self.lines[key] for key in wanted if key in self.lines), self.line)


@dataclass(frozen=True)
class Buffer:
    """The rolling buffer: a tensor of (channels, frames) that persists between inferences, the oldest frame first."""

    line: int
    name: str
    processors: int
    offset: int
    channels: int
    frames: int


@dataclass(frozen=True)
class Description:
    path: Path
    arch: str | None
    layers: tuple[Layer, ...]
    lines: Mapping[str, int]  # the line of each top-level key
    written: Written
    output_map: int | None = None
    buffer: Buffer | None = None

    @property
    def is_placed(self) -> bool:
        """Whether at least half of the layers have masks. Fewer are taken only to tell numbers of channels."""
        with_masks = sum(layer.processors is not None for layer in self.layers)
        return 2 * with_masks >= len(self.layers)

    def sharing(self, layer: Layer) -> list[Layer]:
        """The layer, its `weight_source`, and so on, up to the one that takes weights from the checkpoint."""
        chain = [layer]
        while (source := chain[-1].weight_source) is not None:
            if not self.layers[source].has_weights or any(source == earlier.index for earlier in chain):
                raise InputError(
                    f"{self.path}:{chain[-1].line_of('weight_source')}: weight_source: layer "
                    f"{self.layers[source].label} has no weights of its own to share. Name a layer that has."
                )
            chain.append(self.layers[source])
        return chain
