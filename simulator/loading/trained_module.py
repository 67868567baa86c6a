"""Open a quantized model's file again with its trained checkpoint, to compare the two."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bittrue.graph.model import Model
from bittrue.importer.source import Source
from bittrue.simulator.loading.sources import load_module

if TYPE_CHECKING:
    from torch import nn


def load_trained(source: Source, checkpoint: Path, quantized: Model) -> "nn.Module":
    """The float module, in training mode's numbers. `quantized` was opened from `source`."""
    module, _ = load_module(replace(source, simulate=False, checkpoint=checkpoint), [quantized.input_shapes])
    return module
