"""A plan as the text of a description, and the weights that go with it."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bittrue.exporter.description.entries import Entry, is_1d
from bittrue.exporter.description.packing import input_mask
from bittrue.exporter.description.search import Plan
from bittrue.files import sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.targets.max7800x import stored_weights

_RESERVED = ("input", "stop", "true", "false", "yes", "no", "on", "off", "null", "y", "n", "_orig_mod", "module")


@dataclass(frozen=True)
class Weights:
    """A layer's, as a quantized checkpoint has them."""

    weight: np.ndarray
    bias: np.ndarray | None
    bits: int
    output_shift: int


def word(text: str) -> str:
    """A name that YAML takes for text, and that is no prefix of a checkpoint's wrappers."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text)[:80].strip("_")
    return name if name[:1].isalpha() and name.lower() not in _RESERVED else f"layer_{name}"


def name_entries(entries: Sequence[Entry]) -> None:
    """Those that are the model's own choose first."""
    taken: set[str] = set()
    for entry in sorted(entries, key=lambda entry: bool(entry.reason) or entry.op is None):
        stem = word(entry.name)
        names = (stem if number == 1 else f"{stem}_{number}" for number in range(1, len(entries) + 2))
        entry.name = next(name for name in names if name.lower() not in taken)
        taken.add(entry.name.lower())


def weights_of(op: ops.Weighted) -> Weights:
    weight = ops.swap_channels(op.weight, op.groups) if isinstance(op, ops.ConvTranspose) else op.weight
    shift = op.rescale.total_shift - 8 + op.weight_bits if op.rescale else 0
    return Weights(weight, stored_weights.stored_bias(op) if op.offsets.any() else None, op.weight_bits, shift)


def weight_sources(entries: Iterable[Entry]) -> dict[Entry, Entry]:
    """For each layer with weights, the first that has the same weights, bias and shift."""
    firsts: dict[object, Entry] = {}
    return {
        x: firsts.setdefault(
            (x.weights, x.op.offsets.tobytes(), weights_of(x.op).output_shift, x if x.reason else None), x
        )
        for x in entries
        if x.op
    }


def _mask(mask: int) -> str:
    return f"0x{mask:016x}"


def _pair(sizes: Shape) -> object:
    return sizes[0] if sizes[0] == sizes[1] else list(sizes)


def _operation(op: ops.Weighted | None) -> Iterator[tuple[str, object]]:
    if not isinstance(op, ops.Conv | ops.ConvTranspose):
        yield "operation", "passthrough" if op is None else "linear"
        return
    yield "operation", "conv1d" if is_1d(op) else "conv2d" if isinstance(op, ops.Conv) else "convtranspose2d"
    yield "kernel_size", sizes_text(op.kernel)
    yield "pad", op.padding[0][0] if isinstance(op, ops.Conv) else op.padding[0]
    if isinstance(op, ops.Conv) and max(op.dilation) > 1 and max(op.kernel) > 1:
        yield "dilation", op.dilation[0]
    if op.groups > 1:
        yield "groups", op.groups


def _keys(plan: Plan, entry: Entry, owner: Entry, reshapes_input: bool) -> Iterator[tuple[str, object]]:
    demands, reading, op = plan.demands, entry.reading, entry.op
    index, first, seats = demands.index[entry], reading.sources[0], demands.arrangement.seats
    is_named = [demands.index[source] for source in reading.sources] != [index - 1]
    yield "name", entry.name
    yield "processors", _mask(input_mask(entry, plan.masks))
    yield "output_processors", _mask(plan.masks[entry])
    yield "in_offset", f"{plan.offsets[first] + 4 * reading.crop[0] * first.shape[2] * demands.step(first):#06x}"
    yield "out_offset", f"{plan.offsets[entry]:#06x}"
    options: dict[str, object] = {
        "data_format": not index and ("CHW" if demands.chw else "HWC"),
        "streaming": index < demands.streamed and "true",
        "in_sequences": is_named and f"[{', '.join(source.name for source in reading.sources)}]",
        "read_gap": len(reading.sources) == 1 and seats[first].gap,
        "write_gap": seats[entry].gap,
        "in_crop": any(reading.crop) and list(reading.crop),
        "in_dim": (reading.is_reshaped or (first.is_input and reshapes_input)) and list(reading.shape[1:]),
        "in_channels": is_named and entry.flattens and int(np.prod(reading.shape)),
        "out_channels": entry.shape[0] > 64 and entry.shape[0],  # which no mask tells
        "eltwise": reading.eltwise,
        "operands": reading.operands > 2 and reading.operands,
        "pool_first": not reading.pool_first and "false",
    }
    yield from ((key, value) for key, value in options.items() if value)
    if pool := reading.pool:
        yield f"{pool.kind}_pool", pool.window[0] if is_1d(op) else _pair(pool.window)
        yield "pool_stride", pool.stride[0]
        yield from [("pool_dilation", pool.dilation[0])] * (pool.dilation[0] > 1)
    yield from [("flatten", "true")] * entry.flattens
    yield from _operation(op)
    if op:
        activation = op.rescale and op.rescale.activation
        yield "activate", {"relu": "ReLU", "abs": "Abs", None: "None"}[activation or None]
        yield "quantization", "binary" if op.weight_bits == 1 and op.weight.max() > 0 else op.weight_bits
    options = {
        "output_width": entry.is_wide and 32,
        "weight_source": owner is not entry and owner.name,
        "bias_group": entry in plan.bias_quadrants and [plan.bias_quadrants[entry]],
        "output": entry.is_output and "true",
    }
    yield from ((key, value) for key, value in options.items() if value)


def comment(text: str) -> list[str]:
    printable = "".join(x if x.isascii() and x.isprintable() else "?" for x in text)
    return textwrap.wrap(printable, 118, initial_indent="# ", subsequent_indent="#   ")


def text_of(plan: Plan, arch: str, remarks: Iterable[str], reshapes_input: bool) -> str:
    lines = ["---", *(line for remark in remarks for line in comment(remark)), "", f"arch: {arch}", f"dataset: {arch}"]
    lines += ["", "layers:"]
    owners = weight_sources(plan.demands.entries)
    for index, entry in enumerate(plan.demands.entries):
        shapes = f"{sizes_text(entry.reading.shape)} -> {sizes_text(entry.shape)}"
        lines += [*[""] * bool(index), f"  # Layer {index}: {shapes}" + f". Added: {entry.reason}" * bool(entry.reason)]
        keys = [f"{key}: {value}" for key, value in _keys(plan, entry, owners.get(entry, entry), reshapes_input)]
        lines += [f"  - {keys[0]}", *(f"    {key}" for key in keys[1:])]
    return "\n".join(lines) + "\n"
