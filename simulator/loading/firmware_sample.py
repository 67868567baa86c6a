"""The input in a `sampledata.h` that the vendor's generator wrote, read as if it were a file of inputs."""

from collections.abc import Sequence
from pathlib import Path

from bittrue.files import InputError, PathLike, muted, samples, values
from bittrue.files.stored import HeldArray
from bittrue.importer.source import kind_of, split_source
from bittrue.targets.max7800x.description_file import read_description
from bittrue.targets.max7800x.firmware.sample_data import read_sample


def firmware_sample(path: Path, model: PathLike, shapes: Sequence[str]) -> samples.InputFiles:
    """`shapes` are the texts of --input-shape. A description's first layer tells how the header packs the values."""
    if len(shapes) != 1:
        raise InputError(f"{path}: does not tell its input's shape. Add --input-shape, such as 3,32,32.")
    shape = samples.parse_shape(shapes[0])
    values.check_size(shape)
    first_layer = None
    if kind_of(model) == "description":
        description, _ = split_source(model)
        with muted():  # its warnings are given when the model is opened
            first_layer = read_description(description).layers[0]
    sample = read_sample(path, shape, first_layer)
    return samples.InputFiles([HeldArray.of(path, None, sample)], "chip")
