"""`bittrue.compare`."""

from typing import Any

from bittrue.files import PathLike
from bittrue.simulator import comparing
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.loading.file_or_object import loaded
from bittrue.simulator.loading.objects import AnyModel


def compare(
    model: "AnyModel | PathLike",
    example: Any = None,
    against: PathLike | None = None,
    *,
    inputs: Any = None,
    partial: bool = False,
) -> Comparison:
    """The model against a file, a board's results, or every exact mode and engine. There is no tolerance.

    `inputs` is a batch or an iterator of batches. The default is the example, with extreme and seeded random inputs.
    A board's results are for the inputs, or else for the example alone. `partial` accepts results for only some.
    """
    return comparing.compare(loaded(model, example), example, against, inputs, partial)
