"""`bittrue.evaluate`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from bittrue.simulator.analysis import evaluation
from bittrue.simulator.analysis.float_models import open_float_model
from bittrue.simulator.engines.registry import open_engine
from bittrue.simulator.loading.objects import AnyModel, as_model_with_coding
from bittrue.simulator.loading.scoring import open_scoring
from bittrue.simulator.reports.progress import with_progress_bar

if TYPE_CHECKING:
    from bittrue.conversion.result import Conversion


def evaluate(
    model: "AnyModel | Conversion",
    example: Any,
    batches: Iterable[Any],
    *,
    engine: str | None = None,
    progress: bool | None = None,
    split: bool = True,
    metric: Any = "top1",
    ignore_label: int | None = None,
    unfold: int = 1,
    float_model: Any = None,
    threshold: float | None = None,
) -> evaluation.Evaluation:
    """The score as the chip will have it, over any iterable of `(inputs, labels)`.

    `metric` is "top1", "iou" or "mse", of the first output, or an object with torchmetrics' `update` and `compute`,
    or its class. What has the label `ignore_label` is left out. `unfold` undoes `ai8x.fold` on the first output.
    `float_model` is scored beside it: the trained module, or what a conversion was made from, as a module or as the
    path of an ONNX file.

    One output, or one channel, is class 1 where it exceeds `threshold`: by default 0.5 after a sigmoid. For any other
    it must be given, such as 0 for a logit. A standard int8 model's output is compared as a real number.

    What `convert` returns needs no example. It takes the float model's data, and is scored after `decode`.

    `progress` shows a bar, by default on a terminal. Under `torch.distributed`, every process calls this with the
    same batches and gets the totals; with `split=False`, each brings its own part of the data instead.
    """
    opened, coding = as_model_with_coding(model, example)
    beside = None if float_model is None else open_float_model(float_model, opened, coding is not None)
    batches = with_progress_bar(batches, "Evaluating", progress)
    with open_scoring(metric, ignore_label, unfold, threshold) as scoring:
        return evaluation.evaluate(opened, open_engine(opened, engine), batches, scoring, split, coding, beside)
