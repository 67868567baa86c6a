"""`bittrue.describe`."""

from pathlib import Path
from typing import Any

from bittrue.files import PathLike
from bittrue.files.outputs import Overwrite
from bittrue.simulator.describe import describing
from bittrue.simulator.describe.describing import DescribeResult
from bittrue.simulator.loading.file_or_object import loaded
from bittrue.simulator.loading.objects import AnyModel, as_model, example_for, is_conversion_in_training


def describe(
    model: "AnyModel | PathLike", example: Any, folder: PathLike, *, arch: str = "network", force: bool = False
) -> DescribeResult:
    """Write `network.yaml`, `quantized.pth.tar` and `sample.npy`, from which the vendor's generator builds the model.

    `example` is a batch, whose first input becomes the sample; an exported file needs none. The description is
    placed, checked and compared with the model first. If the model does not fit, an error says why, and nothing is
    written. `arch` names the network in the files. Only files that this function wrote and nobody has changed are
    replaced, unless `force` is set. The checkpoint of a converted module that can be trained on counts as changed.
    """
    given = loaded(model, example)
    batch = None if example is None else example_for(given, example)
    opened = as_model(given, example)
    return describing.write(opened, batch, Path(folder), arch, Overwrite(force), is_conversion_in_training(given))
