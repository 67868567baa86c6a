"""`bittrue.prepare_qat`."""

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


def _require_training_range(x: Array) -> None:
    low, high = float(x.min()), float(x.max())
    if max(-low, high) > 1.001:
        found = f"a batch spans {low:g}..{high:g}, and training takes inputs in -1..1"
        if max(-low, high) > 8 and np.array_equal(x, np.round(x)):
            raise InputError(f"{found}. Divide the chip's values by 128; from an image in 0..255, subtract 128 first.")
        warn("a batch has values past -1..1, which the chip cannot take. Scale and clip them as the firmware will.")


def collect(model: nn.Module, batches: Iterable[Any]) -> None:
    like = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    with torch.no_grad():
        for arrays in inputs_in(batches, model):
            for array in arrays:
                _require_training_range(array)
            try:
                model(*(torch.tensor(array).to(like) for array in arrays))
            except BittrueError:
                raise
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                raise InputError(f"the model fails on a batch of shape {arrays[0].shape}: {brief(error)}") from error


def prepare_qat(
    model: nn.Module, batches: Iterable[Any], policy: Mapping[str, Any] | PathLike, optimizer: Optimizer | None = None
) -> Optimizer | None:
    """Take a float model of chip layers to the start of quantization-aware training, in place.

    This folds batch normalization, calibrates on `batches` (inputs or `(input, label)` pairs, in -1..1), and applies
    the policy, a dict or a YAML file. It returns the optimizer, ready to go on. On an error nothing is changed.
    """
    require_module(model, "prepare_qat")
    inner = modes.unwrap(model)
    deploy.setting_of(inner)
    settings = read_policy(policy, inner)
    if optimizer is not None:
        calibration.require_own(inner, optimizer)
    trial = deploy.copy_of(inner).eval()
    # Each process has updated the statistics of batch normalization from its own last batch.
    statistics = distributed.from_every_rank(
        {name: x.cpu() for name, x in inner.named_buffers() if ".bn." in f".{name}"}
    )[0]
    for name, values in statistics.items():
        trial.get_buffer(name).copy_(values)
    modes.fuse_bn_layers(trial)
    calibration.init_hist(trial)
    collect(trial, batches)
    calibration.init_threshold(trial, settings["outlier_removal_z_score"])
    calibration.apply_scales(trial)

    modes.fuse_bn_layers(inner)
    inner.load_state_dict(trial.state_dict())
    for name, layer in calibration.calibrated_layers(trial).items():
        vars(inner.get_submodule(name))["calibrated"] = getattr(layer, "calibrated", False)
    modes.initiate_qat(inner, settings)
    if statistics and isinstance(model, nn.parallel.DistributedDataParallel):
        warn("folding removed parameters that DistributedDataParallel holds. Wrap model.module anew, then train on.")
    return None if optimizer is None else calibration.update_optimizer(inner, optimizer)
