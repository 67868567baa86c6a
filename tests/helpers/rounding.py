"""A small depthwise network that is trained on the demo's digits, and conversion without the refit."""

import functools
from unittest import mock

import torch
from sklearn.datasets import load_digits
from torch.nn import functional

from bittrue.conversion.rounding import refitting

from helpers.conversion import block, head, separable, seq

HELD_OUT = 450


def nearest_integers():
    """Within this, `convert` refits no layer."""
    return mock.patch.object(refitting, "_FEWEST_INPUTS", float("inf"))


@functools.cache
def trained_depthwise(seed=0, epochs=3):
    """The network, with inputs and labels. It was not trained on the first `HELD_OUT`."""
    data = load_digits()
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(seed)
        order = torch.randperm(len(data.target))
        x, y = torch.tensor(data.images[:, None] / 8 - 1).float()[order], torch.tensor(data.target)[order]
        x = functional.interpolate(x, (16, 16), mode="bilinear")
        blocks = separable(16, 32, 2, 1), separable(32, 32, 1, 1), separable(32, 32, 1, 1)
        model = seq(block(1, 16, 5, 2), *blocks, *head(32, 10))
        batches = [rows for _ in range(epochs) for rows in (HELD_OUT + torch.randperm(len(x) - HELD_OUT)).split(32)]
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, len(batches))
        for rows in batches:
            optimizer.zero_grad()
            functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    return model.eval(), x, y


def smooth_inputs(count, shape):
    """Their values are correlated, as those of real data are. On white noise, the nearest integers are the best."""
    noise = torch.randn(count, *shape)
    for axis in range(1, noise.ndim):
        noise = noise.cumsum(axis)
    return noise / noise.abs().max()
