"""A set's vectors as the generated MAX7800x firmware loads and unloads them.

That follows from a description's placement. A set stores what it needs of it as a `FirmwareLayout`.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from bittrue.files import warn
from bittrue.files.values import Array, Arrays
from bittrue.graph.model import Model
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.firmware.answers import address, unload_order
from bittrue.targets.max7800x.firmware.sample_data import Packing
from bittrue.targets.max7800x.placement.cautions import unloads_wrongly
from bittrue.targets.max7800x.placement.check import every_fault, is_checked
from bittrue.targets.max7800x.placement.masks import LANES, processors_in
from bittrue.targets.max7800x.placement.steps import Network


class FirmwareLayout(TypedDict):
    """The manifest's entry `firmware`."""

    packing: dict[str, Any]  # the fields of the input's `Packing`
    loads: list[tuple[int, int | None]]  # for each input array, its number and its address, or None for a FIFO
    buffer: NotRequired[bool]  # present if the description has a rolling buffer
    wide: bool | None  # whether cnn_unload returns 32-bit values. None if it misreads the outputs


class FirmwareArray(NamedTuple):
    name: str
    rows: Array  # one for each vector
    comment: str


def _loads(network: Network, packing: Packing) -> list[tuple[int, int | None]]:
    """The generator numbers an input array after its first processor, or after its FIFO."""
    first = network.steps[0]
    processors = (
        processors_in(first.input_mask) if packing.chw else [LANES * instance for instance in packing.instances]
    )
    if first.layer.streaming:
        return [(fifo, None) for fifo in range(len(processors))]
    word = first.in_offset // 4
    addresses = [int(address(network.capacity.memory, instance, word)) for instance in packing.instances]
    return list(zip(processors, addresses))


def firmware_of(model: Model) -> FirmwareLayout | None:
    """None unless the model is a description with a placement that is right."""
    if not (isinstance(model, Described) and is_checked(model)) or every_fault(model, search=False):
        return None
    network = Network(model, model.description)
    first = network.steps[0]
    packing = Packing(first.input_mask, first.operands, first.layer.data_format == "CHW")
    can_unload = not unloads_wrongly(network) and "unload" not in model.description.written
    layout = FirmwareLayout(
        packing=asdict(packing),
        loads=_loads(network, packing),
        wide=network.outputs[0].is_wide if can_unload else None,
    )
    if model.description.buffer:
        layout["buffer"] = True
    return layout


def warn_unless_unloadable(firmware: FirmwareLayout | None, header: Path) -> None:
    if firmware and firmware["wide"] is None:
        warn(f"{header}: has no golden_unload, as cnn_unload misreads these outputs. Use bittrue firmware --golden.")


def _input_arrays(firmware: FirmwareLayout, inputs: Array) -> list[FirmwareArray]:
    packing = Packing(**firmware["packing"])
    words_by_array = np.stack([packing.pack(vector) for vector in inputs], axis=1)
    arrays = []
    for (number, start), rows in zip(firmware["loads"], words_by_array):
        action = f"write it to FIFO {number}" if start is None else f"copy it to {int(start):#x}"
        arrays.append(FirmwareArray(f"sample_input_{int(number)}", rows, f"as SAMPLE_INPUT_{int(number)}: {action}"))
    return arrays


def _unload_array(outputs: Arrays, wide: bool, has_buffer: bool, is_sequence: bool) -> FirmwareArray:
    comment = "as cnn_unload returns it"
    if has_buffer:
        comment += f", if the rolling buffer is zeroed {'before the first vector' if is_sequence else 'first'}"
    parts = [output.reshape(len(output), -1)[:, unload_order(output.shape[1:], wide)] for output in outputs]
    return FirmwareArray("unload", np.concatenate(parts, axis=1).astype(np.int32 if wide else np.int8), comment)


def firmware_arrays(
    firmware: FirmwareLayout, inputs: Array, outputs: Arrays, is_sequence: bool = False
) -> list[FirmwareArray]:
    """The further arrays of the C header: the packed inputs, and what `cnn_unload` must return."""
    arrays = _input_arrays(firmware, inputs)
    if firmware["wide"] is not None:
        arrays.append(_unload_array(outputs, firmware["wide"], "buffer" in firmware, is_sequence))
    return arrays
