"""`bittrue.inspect`."""

from collections.abc import Mapping, Sequence
from typing import Any

from bittrue.files import PathLike
from bittrue.simulator.inspection.inspecting import inspect_model
from bittrue.simulator.inspection.result import Inspection
from bittrue.simulator.loading.file_or_object import LoadArguments, has_weights, open_file_or_object
from bittrue.simulator.loading.objects import AnyModel


def inspect(
    model: "AnyModel | PathLike",
    example: Any = None,
    *,
    checkpoint: PathLike | None = None,
    device: str | int | None = None,
    args: Mapping[str, Any] | None = None,
    avg_pool_rounding: bool = False,
    no_bias: Sequence[int] = (),
    trained: bool = True,
) -> Inspection:
    """The layers and their cost. For a MAX7800x, the limits and the placement too: the result is true if it fits.

    For a TFLite file, `hazards` lists the layers that another build of tflite-micro computes differently or gets
    wrong, and `arena` estimates the RAM that it needs. For a quantized ONNX file, `hazards` lists the layers that ONNX
    Runtime can compute differently on some CPU. Each is None where it does not apply.

    `model` is a module, a loaded model, or a file with the arguments of `bittrue.load`. `example` is a batch, of which
    only the shape matters; an ONNX or TFLite file needs none. To have a description's own placement checked, name its
    file, as the module that `load` makes of it has none.

    A model file or a description needs no checkpoint. Without one, or with `trained=False`, no figure of a chip's
    rests on the values of the weights.
    """
    arguments = LoadArguments(checkpoint, device, args, avg_pool_rounding, no_bias)
    trained = trained and has_weights(model, arguments)
    opened = open_file_or_object(model, example, arguments, trained=trained, to_run=False)
    return inspect_model(opened, trained)
