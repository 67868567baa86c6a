"""Whether a quantized checkpoint follows from a trained one."""

from collections.abc import Iterator

import torch

from bittrue.files import InputError
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.layers.base import label


def _layer_differences(layer: str, expected: Checkpoint, actual: Checkpoint) -> Iterator[str]:
    expected_bits = int(expected.flag(layer, "weight_bits")) or 8
    actual_bits = int(actual.flag(layer, "weight_bits")) or 8
    if expected_bits != actual_bits:
        yield f"weight_bits is {actual_bits}, not {expected_bits}"
        return

    for part, unit in (("weight", 1), ("bias", 2 ** (expected_bits - 1))):  # the chip drops a bias's low bits
        expected_values = expected.state.get(f"{layer}op.{part}")
        actual_values = actual.state.get(f"{layer}op.{part}")
        if expected_values is None and actual_values is None:
            continue
        if expected_values is None or actual_values is None or expected_values.shape != actual_values.shape:
            yield f"the {part} has another shape, or only one of the two has it"
            continue
        differing = torch.floor(expected_values / unit) != torch.floor(actual_values / unit)
        if differing.any():
            yield f"{int(differing.sum())} of {differing.numel()} {part} values differ"

    for name in ("output_shift", "final_scale"):
        expected_flag = expected.flag(layer, name)
        actual_flag = actual.flag(layer, name)
        if expected_flag == actual_flag:
            continue
        cause = ""
        if name == "output_shift" and actual_flag - expected_flag == expected.flag(layer, "activation_threshold"):
            cause = ": the activation threshold was left out of it, as old quantizers did"
        yield f"{name} is {actual_flag:g}, not {expected_flag:g}{cause}"


def differences(expected: Checkpoint, actual: Checkpoint) -> dict[str, list[str]]:
    """By layer, how `actual` departs from what quantizing gives. A layer that agrees has an empty list."""
    actual.require_finite()
    if not actual.is_quantized:
        raise InputError(
            f"{actual.path}: is not quantized. The trained checkpoint comes first, the quantized one after --check."
        )
    in_actual_order = [layer for layer in actual.layers if layer in expected.layers]
    in_expected_order = [layer for layer in expected.layers if layer in actual.layers]
    problems_by_name = {}
    for layer in dict.fromkeys([*expected.layers, *actual.layers]):
        if layer in in_actual_order:
            problems = list(_layer_differences(layer, expected, actual))
            if in_actual_order.index(layer) != in_expected_order.index(layer):
                problems.append("it stands elsewhere among the keys, and the code generator goes by their order")
        else:
            side = "trained" if layer in expected.layers else "quantized"
            problems = [f"it is only in the {side} checkpoint"]
        problems_by_name[label(layer[:-1])] = problems
    return problems_by_name
