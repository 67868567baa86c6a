"""A conversion's signal-to-noise ratios, which are measured again once its weights have been trained."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Noise(NamedTuple):
    """In dB, against the float model, on some of the calibration inputs."""

    layers: dict[str, float]  # each layer's, with the noise of all before it
    outputs: list[float]  # each output's, before the host's part


def checksum_of_weights(model: nn.Module) -> str:
    checksum = hashlib.sha256()
    for value in model.state_dict().values():
        checksum.update(value.detach().cpu().double().numpy().tobytes())
    return checksum.hexdigest()


class NoiseMeter:
    def __init__(self, measure: Callable[[Any], Noise]) -> None:
        """`measure` takes the conversion."""
        self._measure = measure
        self._noise: Noise | None = None
        self._checksum = ""  # of the weights that it was measured with

    def read(self, conversion: Any) -> Noise:
        if self._noise is None or checksum_of_weights(conversion.model) != self._checksum:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                self._noise = self._measure(conversion)
            # This comes last, since running chip layers updates the shifts that they store.
            self._checksum = checksum_of_weights(conversion.model)
        return self._noise
