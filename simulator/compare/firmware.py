"""A model against the known answer in a generated folder, and against what a board printed.

Every value that is present is compared. One that is missing keeps the check from passing, unless the caller accepts
partial results.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bittrue.files import InputError
from bittrue.files.values import Array, Arrays, Batch
from bittrue.graph import interpreter, ops
from bittrue.graph.model import Model
from bittrue.simulator.compare.results import Check, Comparison, TensorResult
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.firmware import answers
from bittrue.targets.max7800x.firmware.folder import Folder
from bittrue.targets.max7800x.placement import placing_rules
from bittrue.targets.max7800x.placement.check import first_fault, is_checked
from bittrue.targets.max7800x.placement.steps import Network, Step


def _chip_outputs(model: Model, batch: Batch) -> Arrays:
    tensors = interpreter.run(model.graph, batch)
    return [tensors[output.tensor] for output in model.graph.outputs]


def report_missing(check: Check, missing: str, remedy: str, partial: bool) -> None:
    """`missing` is a sentence that says what the board's results lack."""
    if partial:
        check.notes.append(missing)
    else:
        check.unchecked.append(f"{missing} {remedy}, or give --partial (partial=True) to check only what is there.")


def check_print_out(name: str, printed: answers.PrintOut, expected: Array, inputs: int, partial: bool) -> Check:
    """`expected` has the chip's integers for each result that was begun, and the board was to run `inputs` inputs."""
    tensor = TensorResult("output0", "output")
    check = Check(name, [tensor])
    if printed.failure:
        check.faults.append(printed.failure)
    count = len(printed.values)
    if count == 0:
        return check
    tensor.add_present(expected, printed.values, printed.present)
    missing = []
    if count < inputs:
        missing.append(f"It has results for only the first {count} of {inputs} inputs.")
    if not printed.present.all():
        first = np.argwhere(~printed.present)[0][0]
        missing.append(f"It lacks {(~printed.present).sum():,} line(s), the first of them in result {first}.")
    if missing:
        report_missing(check, " ".join(missing), "Capture the whole run", partial)
    return check


def _take_listed(
    network: Network, step: Step, computed: Array, unclaimed: answers.Expected
) -> tuple[Array, NDArray[np.bool_]]:
    """Remove a layer's bytes from `unclaimed`. Returns its values, and which bytes of each value were listed.

    A byte that is not listed is taken from `computed`, so that the listed bytes of a wide value are still compared.
    """
    instance, word, lane = step.output_layout.cells()
    starts = answers.address(network.capacity.memory, instance, word) + lane
    width = 4 if step.is_wide else 1
    found = np.array([[unclaimed.pop(at + byte, -1) for byte in range(width)] for at in starts.ravel().tolist()])
    listed = found >= 0
    own = computed.astype(f"<i{width}").ravel().view(np.uint8).reshape(found.shape)
    values = np.where(listed, found, own).astype(np.uint8).view(f"<i{width}")
    return values.reshape(computed.shape), listed.reshape(*computed.shape, width)


def against_folder(model: Model, sample: Batch, folder: Folder, partial: bool = False) -> Comparison:
    if not (isinstance(model, Described) and is_checked(model)):
        raise InputError(
            f"{folder.answer}: lists addresses, which only a placed description explains. Name that as MODEL."
        )
    network = Network(model, model.description)
    if any(fault.key.endswith("processors") for fault in placing_rules.faults(network)):
        raise InputError(
            f"{model.description.path}: its processors are wrong, so addresses mean nothing. bittrue inspect says why."
        )
    check = Check(str(folder.answer))
    if fault := first_fault(model):  # the generator's known answer does not depend on the placement
        check.faults.append(fault)
    unclaimed = dict(folder.expected)
    tensors = interpreter.run(model.graph, sample)
    for step in network.answered:
        computed = tensors[step.layer.label]
        values, listed = _take_listed(network, step, computed, unclaimed)
        tensor = TensorResult(step.layer.label, "output")
        tensor.add_present(computed, values, np.asarray(listed.any(-1)))
        check.tensors.append(tensor)
        if not listed.all():
            missing = f"It lists only {listed.all(-1).sum():,} of layer {tensor.name}'s {computed.size:,} values."
            report_missing(check, missing, "Generate the folder with the whole known answer", partial)
    if unclaimed:
        stray = TensorResult("bytes where the description has no output", "output")
        stray.add(np.zeros((1, 0)), np.zeros((1, len(unclaimed))), 0)
        stray.compared = stray.differing = len(unclaimed)
        check.tensors.append(stray)
        check.notes.append(f"The first is at {min(unclaimed):#x}. Was the folder generated from this description?")
    result = Comparison([check], 1)
    if folder.round_avg is None and check.first:
        result.notes.append(
            "The folder does not note the generator's options. Give any --no-bias or --avg-pool-rounding yourself."
        )
    return result


def against_print_out(model: Model, batches: Iterable[Batch], path: Path, partial: bool = False) -> Comparison | None:
    """None if the file is no print-out. Firmware that runs one input again and again is compared each time."""
    if path.suffix.lower() in (".onnx", ".tflite") or not (path.is_file() and model.has_graph):
        return None
    graph = model.graph
    last = [node.op for node in graph.needed_for(x.tensor for x in graph.outputs) if node.layer][-1:]
    wide = any(isinstance(op, ops.Weighted) and op.rescale is None for op in last)
    printed = answers.read_print_out(path, [graph.values[x.tensor].shape for x in graph.outputs], wide)
    if printed is None:
        return None
    count = len(printed.values)
    computed = [printed.values[:0]]
    inputs = 0
    for batch in batches:
        if inputs < count:
            computed += _chip_outputs(model, tuple(x[: count - inputs] for x in batch))
        inputs += len(batch[0])
    if count > inputs and inputs != 1:
        raise InputError(
            f"{path}: has {count} results, for {inputs} inputs. Give those that the board ran, with --inputs."
        )
    expected = np.broadcast_to(np.concatenate(computed), printed.values.shape)
    return Comparison([check_print_out(str(path), printed, expected, inputs, partial)], count)
