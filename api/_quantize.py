"""`bittrue.quantize`."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from bittrue.files import InputError, PathLike, write_file
from bittrue.importer.checkpoint import quantizing, unpickle
from bittrue.importer.checkpoint.reader import as_checkpoint, read_checkpoint
from bittrue.layers.modes import unwrap


def quantize(
    trained: PathLike | Mapping[str, Any] | nn.Module,
    output: PathLike | None = None,
    *,
    clip_method: str | None = None,
    scale: float | None = None,
    stddev: float | None = None,
    weight_bits: int | None = None,
    model: nn.Module | None = None,
    bn_eps: float | None = None,
    arch: str | None = None,
) -> quantizing.Quantization:
    """The checkpoint that goes to the chip, from a trained one's file or dict, or from the module itself.

    It is written to `output`, if that is given. Batch normalization that is still to be folded needs the float
    `model`, or `bn_eps`. `clip_method` picks an older method: "SCALE", "MAX", "AVGMAX" or "STDDEV".
    `arch` is the name that the vendor's code generator compares with the description's, if the checkpoint has none.
    """
    options = quantizing.Options(clip_method, scale, stddev, weight_bits, bn_eps, arch)
    if isinstance(trained, nn.Module):
        model = unwrap(trained)
        trained = {"state_dict": copy.deepcopy(model.state_dict())}  # or training on would change the result
    if isinstance(trained, Mapping):
        checkpoint = as_checkpoint(trained, Path("the checkpoint"))
    elif output is not None and Path(output).resolve() == Path(trained).resolve():
        raise InputError(f"{output}: is the trained checkpoint, which would be lost. Write to another file.")
    else:
        checkpoint = read_checkpoint(trained)
    result = quantizing.quantize(checkpoint, options, None if model is None else unwrap(model))
    if output is not None:
        write_file(output, unpickle.to_bytes(result.checkpoint))
    return result
