"""`bittrue.sensitivity`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from bittrue.conversion.max7800x.result import ChipConversion
from bittrue.conversion.named_float_model import as_float_module
from bittrue.conversion.result import Conversion
from bittrue.files import InputError, PathLike
from bittrue.graph.model import Model, settled
from bittrue.importer.batches import labelled_in
from bittrue.importer.modules import require_module
from bittrue.importer.source import Source
from bittrue.layers.modes import unwrap
from bittrue.simulator.analysis import int8_sensitivity
from bittrue.simulator.analysis import sensitivity as noise
from bittrue.simulator.loading.converted import coding_of_loaded
from bittrue.simulator.loading.file_or_object import loaded
from bittrue.simulator.loading.scoring import open_scoring
from bittrue.simulator.loading.sources import load_for_python
from bittrue.simulator.loading.trained_module import load_trained


def _standard_model(given: Any) -> Model | None:
    """The TFLite or quantized ONNX model that this is or holds."""
    if isinstance(given, ChipConversion):
        raise InputError(
            "sensitivity: a conversion for a MAX7800x has other layers than its float model. Its `noise` has each "
            "layer's ratio against that model."
        )
    model = settled(given.model if isinstance(given, Conversion) else given)
    return model if isinstance(model, Model) and not model.target.has_simulate_mode else None


def sensitivity(
    float_model: nn.Module | PathLike,
    chip_model: Any,
    batches: Iterable[Any],
    *,
    metric: Any = None,
    ignore_label: int | None = None,
    unfold: int = 1,
    threshold: float | None = None,
) -> noise.Sensitivity:
    """Each layer's signal-to-quantization-noise ratios, saturation and unused range, worst first.

    A batch is an input or an `(input, label)` pair. For a MAX7800x, both models are of one architecture of chip layers,
    and an input is in the chip's range or, as floats, in the training range -1..1.

    `chip_model` may also be a TFLite or quantized ONNX model: loaded, trainable, or what `convert` returns.
    `float_model` is then the module, or the path of the float file, that it was made from, and takes the inputs.

    It may be a converted folder too. If that is for a MAX7800x, `float_model` is the path of its float weights, such as
    its `qat.pth.tar`, and the inputs are the converted model's real data.

    With labels, each layer also has `lost`: how much worse the float model scores when that layer alone is the
    chip's. The keywords are those of `evaluate`. Without any, labels that are no classes are passed over.
    """
    source = Source(chip_model, checkpoint=None) if isinstance(chip_model, str | os.PathLike) else None
    chip_model = loaded(chip_model)
    model = _standard_model(chip_model)
    chip_coding = None
    if model is not None:
        float_model = as_float_module(float_model)
    elif source is not None and source.folder is not None:
        if isinstance(float_model, str | os.PathLike):
            float_model = load_trained(source, Path(float_model), chip_model)
        chip_coding = coding_of_loaded(chip_model)
        chip_model = load_for_python(source, example=None)
    else:
        require_module(chip_model, "sensitivity")
    require_module(float_model, "sensitivity")
    assert isinstance(float_model, nn.Module)
    is_asked = metric is not None or ignore_label is not None or unfold != 1 or threshold is not None
    with open_scoring("top1" if metric is None else metric, ignore_label, unfold, threshold) as scoring:
        pairs = labelled_in(batches, unwrap(float_model), paired=is_asked)
        asked = scoring if is_asked else None
        if chip_coding is not None:
            encoded = ((list(chip_coding.encoded(chip_coding.floats(tuple(x)))), labels) for x, labels in pairs)
            return noise.sensitivity(float_model, chip_model, encoded, asked, chip_coding, was_real=True)
        if model is None:
            return noise.sensitivity(float_model, chip_model, pairs, asked)
        coding = coding_of_loaded(model)
        reader = int8_sensitivity.InputReader(float_model, model, coding)
        read = ((reader.from_either(arrays), labels) for arrays, labels in pairs)
        return int8_sensitivity.sensitivity(float_model, model, read, asked, coding)
