"""Whether a quantized checkpoint follows from a trained one."""

from collections.abc import Iterator

import torch

from bittrue.files import InputError
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.layers.base import label


def _layer_differences(layer: str, expected: Checkpoint, actual: Checkpoint) -> Iterator[str]:
    sides = (expected, actual)
    wanted_bits, found_bits = (int(side.flag(layer, "weight_bits")) or 8 for side in sides)
    if wanted_bits != found_bits:
        yield f"weight_bits is {found_bits}, not {wanted_bits}"
        return
    for part, unit in (("weight", 1), ("bias", 2 ** (wanted_bits - 1))):  # the chip drops a bias's low bits
        wanted, found = (side.state.get(f"{layer}op.{part}") for side in sides)
        if wanted is None or found is None or wanted.shape != found.shape:
            yield from () if wanted is found else [f"the {part} has another shape, or only one of the two has it"]
        elif count := int((torch.floor(wanted / unit) != torch.floor(found / unit)).sum()):
            yield f"{count} of {wanted.numel()} {part} values differ"
    for name in ("output_shift", "final_scale"):
        should_be, stored = (side.flag(layer, name) for side in sides)
        if should_be != stored:
            forgot = name == "output_shift" and stored - should_be == expected.flag(layer, "activation_threshold")
            cause = ": the activation threshold was left out of it, as old quantizers did" if forgot else ""
            yield f"{name} is {stored:g}, not {should_be:g}{cause}"


def differences(expected: Checkpoint, actual: Checkpoint) -> dict[str, list[str]]:
    """By layer, how `actual` departs from what quantizing gives. A layer that agrees has an empty list."""
    actual.require_finite()
    if not actual.is_quantized:
        raise InputError(
            f"{actual.path}: is not quantized. The trained checkpoint comes first, the quantized one after --check."
        )
    shared = [layer for layer in actual.layers if layer in expected.layers]
    found = {}
    for layer in dict.fromkeys([*expected.layers, *actual.layers]):
        if layer not in shared:
            found[layer] = [f"it is only in the {'trained' if layer in expected.layers else 'quantized'} checkpoint"]
            continue
        found[layer] = list(_layer_differences(layer, expected, actual))
        if shared.index(layer) != [x for x in expected.layers if x in shared].index(layer):
            found[layer].append("it stands elsewhere among the keys, and the code generator goes by their order")
    return {label(layer[:-1]): problems for layer, problems in found.items()}
