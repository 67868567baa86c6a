"""Take a float model of chip layers to the start of quantization-aware training (QAT).

Batch normalization is folded, the activations' ranges are calibrated on the user's batches, and the policy is applied.
All that can fail is done on a copy, so that an error leaves the user's model as it was.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from bittrue.files import BittrueError, InputError, PathLike, brief, warn
from bittrue.files.values import Array
from bittrue.importer.batches import inputs_in
from bittrue.importer.modules import require_module
from bittrue.importer.policy import read_policy
from bittrue.layers import modes
from bittrue.layers.capture import deploy
from bittrue.layers.training import calibration, distributed

_TRAINING_LIMIT = 1.001  # inputs are in -1..1, apart from rounding
_PLAUSIBLE_LIMIT = 8  # whole numbers past this are no normalized data


def _require_training_range(batch: Array) -> None:
    low = float(batch.min())
    high = float(batch.max())
    magnitude = max(-low, high)
    if magnitude > _PLAUSIBLE_LIMIT and np.array_equal(batch, np.round(batch)):
        raise InputError(
            f"a batch spans {low:g}..{high:g}, and training takes inputs in -1..1. Divide the chip's values by 128; "
            "from an image in 0..255, subtract 128 first."
        )
    if magnitude > _TRAINING_LIMIT:
        warn("a batch has values past -1..1, which the chip cannot take. Scale and clip them as the firmware will.")


def run_on_batches(model: nn.Module, batches: Iterable[Any]) -> None:
    """Run the model for the sake of its hooks. Data that does not suit it raises an `InputError`."""
    parameter = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    with torch.no_grad():
        for arrays in inputs_in(batches, model):
            for array in arrays:
                _require_training_range(array)
            try:
                model(*(torch.tensor(array).to(parameter) for array in arrays))
            except BittrueError:
                raise
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                raise InputError(f"the model fails on a batch of shape {arrays[0].shape}: {brief(error)}") from error


def _batch_norm_statistics(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those of the first process. In distributed training, each has updated them from its own last batch."""
    own = {name: buffer.cpu() for name, buffer in model.named_buffers() if ".bn." in f".{name}"}
    return distributed.from_every_rank(own)[0]


def _calibrate(
    model: nn.Module, statistics: Mapping[str, torch.Tensor], batches: Iterable[Any], z_score: float
) -> None:
    for name, values in statistics.items():
        model.get_buffer(name).copy_(values)
    modes.fuse_bn_layers(model)
    calibration.init_hist(model)
    run_on_batches(model, batches)
    calibration.init_threshold(model, z_score)
    calibration.apply_scales(model)


def _adopt_calibration(model: nn.Module, calibrated: nn.Module) -> None:
    modes.fuse_bn_layers(model)
    model.load_state_dict(calibrated.state_dict())
    for name, layer in calibration.calibrated_layers(calibrated).items():  # the flag is no part of the state_dict
        vars(model.get_submodule(name))["calibrated"] = vars(layer).get("calibrated", False)


def prepare(
    model: nn.Module, batches: Iterable[Any], policy: Mapping[str, Any] | PathLike, optimizer: Optimizer | None = None
) -> Optimizer | None:
    """Changes the model in place, and returns the optimizer for its new parameters."""
    require_module(model, "prepare_qat")
    inner = modes.unwrap(model)
    deploy.setting_of(inner)  # which refuses a model without chip layers
    settings = read_policy(policy, inner)
    if optimizer is not None:
        calibration.require_own(inner, optimizer)
    trial = deploy.copy_of(inner).eval()
    statistics = _batch_norm_statistics(inner)
    _calibrate(trial, statistics, batches, settings["outlier_removal_z_score"])

    _adopt_calibration(inner, trial)
    modes.initiate_qat(inner, settings)
    if statistics and isinstance(model, nn.parallel.DistributedDataParallel):
        warn("folding removed parameters that DistributedDataParallel holds. Wrap model.module anew, then train on.")
    return None if optimizer is None else calibration.update_optimizer(inner, optimizer)
