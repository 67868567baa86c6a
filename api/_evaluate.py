"""`bittrue.evaluate`."""

import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from bittrue.files import PathLike
from bittrue.simulator.analysis import evaluation, python_batches
from bittrue.simulator.analysis.float_models import open_float_model
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.file_or_object import loaded
from bittrue.simulator.loading.model_with_data import with_data_at
from bittrue.simulator.loading.objects import AnyModel, as_scored_model, range_by_first_batch
from bittrue.simulator.loading.scoring import open_scoring
from bittrue.simulator.reports.progress import with_progress_bar

if TYPE_CHECKING:
    from bittrue.conversion.result import Conversion


def evaluate(
    model: "AnyModel | Conversion | PathLike",
    example: Any,
    batches: Iterable[Any] | PathLike,
    *,
    engine: str | None = None,
    progress: bool | None = None,
    split: bool = True,
    metric: Any = "top1",
    ignore_label: int | None = None,
    unfold: int = 1,
    float_model: Any = None,
    threshold: float | None = None,
    input_range: str | None = None,
) -> evaluation.Evaluation:
    """The score as the device will have it, over any iterable of `(inputs, labels)`.

    `metric` is "top1", "iou" or "mse", of the first output, or an object with torchmetrics' `update` and `compute`,
    or its class. What has the label `ignore_label` is left out. `unfold` undoes `ai8x.fold` on the first output.
    `float_model` is scored beside it: the trained module, or what a conversion or a quantized ONNX file was made from,
    as a module or as the path of an ONNX or TFLite file.

    One output, or one channel, is class 1 where it exceeds `threshold`: by default 0.5 after a sigmoid. For any other
    it must be given, such as 0 for a logit. A standard int8 model's output is compared as a real number.

    What `convert` returns needs no example. It takes the float model's data, and is scored after `decode`. So does a
    converted model that was loaded or is named by its folder, if its first batch has fractions or the sensor's type,
    and otherwise with `input_range="real"`. Other batches are what `encode` gives, which `input_range="chip"` must
    confirm where the float model's data is whole numbers too. For any other standard int8 model, "real" quantizes the
    data with the input's scale.

    `batches` may also be the path of data that has its labels, such as a folder with a subfolder for each class. It is
    read as `--inputs` is, and `input_range` is then any `--input-range`.

    `progress` shows a bar, by default on a terminal. Under `torch.distributed`, every process calls this with the
    same batches and gets the totals; with `split=False`, each brings its own part of the data instead.
    """
    model = loaded(model, example)
    if isinstance(batches, str | os.PathLike):
        opened, coding, _ = as_scored_model(model, example, "real" if input_range == "real" else None)
        with open_scoring(metric, ignore_label, unfold, threshold) as scoring:
            data = with_data_at(batches, opened, coding, input_range, is_decoded=not scoring.is_of_classes)
            return evaluation.evaluate_files(
                data.require_inputs(),
                data.labels(None),
                open_engine(opened, engine),
                scoring,
                coding,
                float_model,
                progress=lambda items, _, title: iter(with_progress_bar(items, title, progress)),
                split=split,
            )

    batches = with_progress_bar(batches, "Evaluating", progress)
    if input_range is None:
        input_range, batches = range_by_first_batch(model, batches)
    opened, coding, is_real = as_scored_model(model, example, input_range)
    needs_encode = is_real and coding is not None
    beside = None if float_model is None else open_float_model(float_model, opened, needs_encode)
    with open_scoring(metric, ignore_label, unfold, threshold) as scoring:
        read_inputs = None
        if is_real and coding is None:
            read_inputs = functools.partial(python_batches.quantized, opened)
        elif not is_real and input_range is None:
            read_inputs = functools.partial(python_batches.as_encoded, opened, coding, not scoring.is_of_classes)
        runner = open_engine(opened, engine)
        return evaluation.evaluate(
            opened, runner, batches, scoring, split, coding, beside, not needs_encode, read_inputs
        )
