"""`bittrue.load`."""

from collections.abc import Mapping, Sequence
from typing import Any

from bittrue.files import PathLike
from bittrue.importer.source import Source
from bittrue.simulator.loading.sources import load_for_python


def load(
    model: PathLike,
    checkpoint: PathLike | None = None,
    example: Any = None,
    *,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = False,
    no_bias: Sequence[int] = (),
    sequence: bool | None = None,
) -> Any:
    """A model file (`model.py`, `model.py:factory`) or a description (`network.yaml`), as chip layers in simulate mode.

    A folder that `convert` wrote needs no other argument. The result's `encoding` then leads from the float model's
    data to its integers, and back.

    A model file is code, and is run. `example` is a batch, of which only the shape matters. `args` go to the
    factory, beside what the example and the checkpoint tell. A trained checkpoint is quantized, with a warning.
    `device` is "MAX78000" by default, unless the checkpoint is one that `convert` made for another. For a
    standard int8 file it is "tflite-micro" by default, or another build such as "arduino".

    `no_bias` lists the layers of a description that the generator's `--no-bias` does.

    For a model with state, `sequence=True` takes all inputs as one stream, and carries the state from input to input
    and from call to call. With `sequence=False` each input starts afresh, which is a description's default. With
    neither, a TFLite model or an export with ports for the state refuses more than one input.

    A standard int8 TFLite file, a quantized ONNX file, or a file that bittrue exported, needs nothing else, but for an
    example if it leaves sizes open. It gives no torch module, but a model
    that `Simulator`, `evaluate`, `export`, `compare` and `golden` take.
    """
    source = Source(model, checkpoint, device, args or {}, avg_pool_rounding, no_bias=tuple(no_bias), sequence=sequence)
    return load_for_python(source, example)
