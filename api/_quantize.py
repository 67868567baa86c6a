"""`bittrue.quantize`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from bittrue.files import PathLike
from bittrue.importer.checkpoint.quantize_files import quantize_and_save
from bittrue.importer.checkpoint.quantizing import Options, Quantization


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
    calibration: Iterable[Any] | None = None,
    max_weight_bytes: int | None = None,
    force: bool = False,
    transposed: Sequence[str] | None = None,
) -> Quantization:
    """The checkpoint that goes to the chip, from a trained one's file or dict, or from the module itself.

    It is written to `output`, if that is given. Batch normalization that is still to be folded needs the float
    `model`, or `bn_eps`. Square weights do not show whether their convolution is transposed, so with `bn_eps`,
    `transposed` lists the layers that are: `[]` for none.

    `clip_method` picks an older method: "SCALE", "MAX", "AVGMAX" or "STDDEV". `arch` is the name that the vendor's
    code generator compares with the description's, if the checkpoint has none.

    `calibration` fits a model that had no QAT to the chip's range, on a copy. It is an array of inputs, or batches as
    `prepare_qat` takes them: floats in -1..1, or the chip's integers. With it, `max_weight_bytes` chooses each layer's
    bits. That choice is the result's `policy`, and is written beside `output` as NAME.policy.yaml.

    Only earlier results of this function are replaced, unless `force` is set.
    """
    options = Options(
        clip_method, scale, stddev, weight_bits, bn_eps, arch, calibration is not None, max_weight_bytes, transposed
    )
    return quantize_and_save(trained, output, options, model, calibration, force)
