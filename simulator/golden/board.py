"""A set's vectors as generated firmware loads and unloads them."""

from typing import Any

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


def firmware_of(model: Model) -> dict[str, Any] | None:
    """What a set notes of a description's placement, if it has one that is right."""
    if not (isinstance(model, Described) and is_checked(model)) or every_fault(model, search=False):
        return None
    network = Network(model, model.description)
    first, memory = network.steps[0], network.capacity.memory
    packing = Packing(first.input_mask, first.operands, first.layer.data_format == "CHW")
    numbers = processors_in(first.input_mask) if packing.chw else [LANES * instance for instance in packing.instances]
    addresses = [int(address(memory, instance, first.in_offset // 4)) for instance in packing.instances]
    loads = [[fifo, None] for fifo in range(len(numbers))] if first.layer.streaming else list(zip(numbers, addresses))
    is_unknown = bool(unloads_wrongly(network)) or "unload" in model.description.written
    buffered = {"buffer": True} if model.description.buffer else {}
    return {
        "packing": vars(packing),
        "loads": loads,
        **buffered,
        "wide": None if is_unknown else network.outputs[0].is_wide,
    }


def warn_unless_unloadable(firmware: dict[str, Any] | None, header: object) -> None:
    if firmware and firmware["wide"] is None:
        warn(f"{header}: has no golden_unload, as cnn_unload misreads these outputs. bittrue inspect says why.")


def packed(firmware: dict[str, Any], inputs: Array, outputs: Arrays) -> dict[str, tuple[Array, str]]:
    """Further arrays for the header, each with a comment."""
    words, found = np.stack([Packing(**firmware["packing"]).pack(x) for x in inputs], 1), {}
    for (number, start), rows in zip(firmware["loads"], words):
        where = f"write it to FIFO {number}" if start is None else f"copy it to {int(start):#x}"
        found[f"sample_input_{int(number)}"] = rows, f"as SAMPLE_INPUT_{int(number)}: {where}"
    if (wide := firmware["wide"]) is not None:
        comment = "as cnn_unload returns it" + ", if the rolling buffer is zeroed first" * ("buffer" in firmware)
        parts = [y.reshape(len(y), -1)[:, unload_order(y.shape[1:], wide)] for y in outputs]
        found["unload"] = np.concatenate(parts, 1).astype(np.int32 if wide else np.int8), comment
    return found
