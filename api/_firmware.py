"""`bittrue.firmware`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bittrue.exporter.firmware.names import DEFAULT_NAME
from bittrue.files import PathLike
from bittrue.files.outputs import Overwrite
from bittrue.importer.source import Source, split_source
from bittrue.simulator.firmware import writing
from bittrue.simulator.firmware.writing import FirmwareResult
from bittrue.simulator.loading.file_or_object import LoadArguments
from bittrue.simulator.loading.objects import AnyModel, as_model, without_conversion
from bittrue.simulator.loading.sources import open_with_example, require_weights


def firmware(
    model: "AnyModel | PathLike",
    folder: PathLike,
    *,
    name: str = DEFAULT_NAME,
    golden: PathLike | None = None,
    description: PathLike | None = None,
    example: Any = None,
    checkpoint: PathLike | None = None,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = False,
    no_bias: Sequence[int] = (),
    force: bool = False,
) -> FirmwareResult:
    """Write the C code around the network for a board: encoding, running, decoding, and with `golden` a self-test.

    `model` is a module, a loaded model, a conversion, or a file or folder with the arguments of `bittrue.load`.
    `example` is a batch, which only a chip model that was not converted needs, for its shape. `description` is the
    network.yaml that a chip's cnn.c is generated from. Every file, symbol and macro starts with `name`. Only files that
    this function wrote and nobody has changed are replaced, unless `force` is set.
    """
    description_path = None if description is None else Path(description)
    golden_path = None if golden is None else Path(golden)
    overwrite = Overwrite(force).protecting(description, checkpoint)
    if not isinstance(model, str | os.PathLike):
        LoadArguments(checkpoint, device, args, avg_pool_rounding, no_bias).require_none()
        request = writing.claim(Path(folder), name, golden_path, overwrite)
        return writing.write(as_model(without_conversion(model), example), None, description_path, request)

    model_file, _ = split_source(model)
    request = writing.claim(Path(folder), name, golden_path, overwrite.protecting(model_file))
    named = Source(
        model, checkpoint, device, args or {}, avg_pool_rounding, no_bias=tuple(no_bias), checks_placement=False
    )
    source, description_path = writing.with_description(named, description_path)
    require_weights(source)
    return writing.write(open_with_example(source, example), source, description_path, request)
