"""`bittrue.trainable`."""

import copy
import os
from typing import Any

from bittrue.conversion.max7800x.result import ChipConversion
from bittrue.conversion.max7800x.trainable import TrainableChip
from bittrue.conversion.result import Conversion
from bittrue.files import InputError
from bittrue.importer.source import Source, kind_of
from bittrue.layers.trainable.module import Trainable
from bittrue.simulator.training import opening


def trainable(
    model: Any, example: Any = None, *, device: str | int | None = None, sequence: bool | None = None
) -> Trainable | TrainableChip:
    """An integer model as a torch module, whose forward pass is the device's, bit for bit.

    `model` is a TFLite file or its C array, a quantized ONNX file, what `load` reads from one, or what `convert`
    returns or writes. It is copied, and stays as it is. `example`, `device` and `sequence` go with a path, as in
    `load`.

    The module takes what `Simulator.run` takes, and returns the same values as a list of float tensors. Its
    parameters are the real weights and biases, and gradients pass straight through rounding. `save(path)` writes the
    model's own kind of file. `Simulator`, `evaluate`, `export`, `compare` and `golden` take the module as it is.
    """
    if isinstance(model, str | os.PathLike):
        source = Source(model, None, device, sequence=sequence)
        if source.folder is not None and kind_of(source.model) == "code":
            return TrainableChip.of_folder(source, example)
        return opening.open_file(source, example)
    for name, value in (("device", device), ("sequence", sequence)):
        if value is not None:
            raise InputError(
                f"{name}= goes with a model that is named by its file, and this one is loaded already. Leave it out, "
                "or name the file. To move the module to a GPU, call its method `to`."
            )
    if isinstance(model, ChipConversion):
        return TrainableChip.of_conversion(model)
    if isinstance(model, Conversion):
        model = model.model
    if isinstance(model, Trainable | TrainableChip):
        return copy.deepcopy(model)
    return opening.open_object(model)
