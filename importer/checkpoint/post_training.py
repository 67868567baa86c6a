"""Quantize a trained checkpoint, having first calibrated its model and chosen its bits where that is asked for."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from bittrue.files import InputError, warn
from bittrue.importer import qat_preparation, weight_budget
from bittrue.importer.checkpoint import calibrating, choosing_bits, provenance, quantizing
from bittrue.importer.checkpoint.quantizing import Options, Quantization
from bittrue.importer.checkpoint.reader import Checkpoint, as_checkpoint
from bittrue.layers import modes
from bittrue.layers.base import chip_layers
from bittrue.layers.capture import deploy
from bittrue.layers.training import distributed
from bittrue.layers.weighted import QuantizationAwareModule


def _start_epoch(trained: Checkpoint) -> int:
    """The vendor's train.py resumes a float checkpoint only under a policy that starts after its epoch."""
    epoch = trained.content.get("epoch")
    if type(epoch) is int and epoch >= 0 and trained.layers_without_qat:
        return epoch + 1
    return weight_budget.START_EPOCH


def _resume_qat(model: nn.Module, data: calibrating.Data) -> None:
    """Put a model that had quantization-aware training back in that mode, with the bits and ranges that it had."""
    own_settings = {
        name: choosing_bits.settings_of(layer)
        for name, layer in chip_layers(model).items()
        if isinstance(layer, QuantizationAwareModule)
    }
    modes.fuse_bn_layers(model)
    modes.initiate_qat(model, {"overrides": own_settings})
    qat_preparation.run_on_batches(model, data.selection())  # to report data that does not suit the model


def quantized(
    trained: Checkpoint, options: Options, model: nn.Module | None, batches: Iterable[Any] | None
) -> Quantization:
    """It changes none of its arguments, and writes nothing."""
    if model is not None:
        quantizing.require_options_agree(options, model)
    if not options.calibrates:
        return quantizing.quantize(trained, options, model)
    quantizing.require_trained(trained)
    if model is None or batches is None:
        raise InputError("--calibration runs the model. Add --model MODEL.py (model= in Python).")
    had_qat = not trained.layers_without_qat
    budget = options.max_weight_bytes
    if had_qat and budget is None:
        warn(f"{trained.path}: had quantization-aware training, whose ranges are kept. The calibration is not used.")
        return quantizing.quantize(trained, replace(options, calibrates=False), model)

    model = calibrating.holding(model, trained)
    data = calibrating.Data(batches, model)
    float_model = None if had_qat or budget is None else deploy.copy_of(model)
    if had_qat:
        _resume_qat(model, data)
    else:
        qat_preparation.prepare(model, data, {"weight_bits": options.weight_bits or 8})
    policy = None
    if budget is not None:
        selection = distributed.from_every_rank(data.selection())[0]  # so that all processes choose alike
        chosen_bits = choosing_bits.best_policy(model, float_model, selection, budget)
        policy = {"start_epoch": _start_epoch(trained), **chosen_bits}
        modes.initiate_qat(model, policy)
    result = quantizing.quantize(calibrating.with_state_of(model, trained), options, model)
    return replace(result, policy=policy)


def differences_from(
    trained: Checkpoint, actual: Checkpoint, options: Options, model: nn.Module | None, batches: Iterable[Any] | None
) -> dict[str, list[str]]:
    """By layer, how the quantized checkpoint `actual` departs from what quantizing `trained` gives."""
    expected = quantized(trained, quantizing.as_made(options, actual), model, batches)
    return provenance.differences(as_checkpoint(expected.checkpoint, trained.path), actual)
