"""Compare a model with the known answer in a folder of generated firmware.

Every value that is present is compared. One that is missing keeps the check from passing, unless the caller accepts
partial results.
"""

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError
from bittrue.files.values import Array, Batch
from bittrue.graph import interpreter
from bittrue.graph.model import Model
from bittrue.simulator.compare.board.judging import report_missing
from bittrue.simulator.compare.results import Check, Comparison, TensorResult
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.firmware import answers
from bittrue.targets.max7800x.firmware.folder import Folder
from bittrue.targets.max7800x.placement import placing_rules
from bittrue.targets.max7800x.placement.check import first_fault, is_checked
from bittrue.targets.max7800x.placement.steps import Network, Step

_NOT_LISTED = -1  # in place of a byte


def _take_listed(
    network: Network, step: Step, computed: Array, unclaimed: answers.Expected
) -> tuple[Array, NDArray[np.bool_]]:
    """Remove a layer's bytes from `unclaimed`. Returns its values, and which bytes of each value were listed.

    A byte that is not listed is taken from `computed`, so that the listed bytes of a wide value are still compared.
    """
    instance, word, lane = step.output_layout.cells()
    addresses = answers.address(network.capacity.memory, instance, word) + lane
    width = 4 if step.is_wide else 1
    listed_bytes = np.array(
        [
            [unclaimed.pop(address + offset, _NOT_LISTED) for offset in range(width)]
            for address in addresses.ravel().tolist()
        ]
    )
    is_listed = listed_bytes != _NOT_LISTED
    computed_bytes = computed.astype(f"<i{width}").ravel().view(np.uint8).reshape(listed_bytes.shape)
    values = np.where(is_listed, listed_bytes, computed_bytes).astype(np.uint8).view(f"<i{width}")
    return values.reshape(computed.shape), is_listed.reshape(*computed.shape, width)


def _add_stray_bytes(check: Check, stray: answers.Expected) -> None:
    """Every byte of the known answer that belongs to no output is a difference."""
    count = len(stray)
    name = "bytes where the description has no output"
    check.tensors.append(TensorResult(name, "output", compared=count, differing=count, shapes=((0,), (count,))))
    check.notes.append(f"The first is at {min(stray):#x}. Was the folder generated from this description?")


def against_folder(model: Model, sample: Batch, folder: Folder, partial: bool = False) -> Comparison:
    """The known answer lists bytes by their address, so the model must be a description with a placement."""
    if not (isinstance(model, Described) and is_checked(model)):
        raise InputError(
            f"{folder.answer}: lists values by their addresses, which only a placed description explains. Name the "
            "one that the firmware was generated from as MODEL, with its checkpoint: DIR/network.yaml -c "
            "DIR/quantized.pth.tar."
        )
    network = Network(model, model.description)
    if any(fault.key.endswith("processors") for fault in placing_rules.faults(network)):
        raise InputError(
            f"{model.description.path}: its processors are wrong, so addresses mean nothing. bittrue inspect says why."
        )
    check = Check(str(folder.answer))
    placement_fault = first_fault(model)
    if placement_fault:  # no value shows it, as the generator's known answer does not depend on the placement
        check.faults.append(placement_fault)
    unclaimed = dict(folder.expected)
    tensors = interpreter.run(model.graph, sample)
    for step in network.answered:
        computed = tensors[step.layer.label]
        values, is_byte_listed = _take_listed(network, step, computed, unclaimed)
        tensor = TensorResult(step.layer.label, "output")
        tensor.add_present(computed, values, present=np.asarray(is_byte_listed.any(-1)))
        check.tensors.append(tensor)
        whole_values = is_byte_listed.all(-1).sum()
        if whole_values < computed.size:
            missing = f"It lists only {whole_values:,} of layer {tensor.name}'s {computed.size:,} values."
            report_missing(check, missing, "Generate the folder with the whole known answer", partial)
    if unclaimed:
        _add_stray_bytes(check, unclaimed)
    result = Comparison([check], count=1)
    if folder.round_avg is None and check.first:
        result.notes.append(
            "The folder does not note the generator's options. Give any --no-bias or --avg-pool-rounding yourself."
        )
    return result
