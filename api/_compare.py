"""`bittrue.compare`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from bittrue.files import values
from bittrue.files.paths import PathLike
from bittrue.layers.capture.captured import Captured, capture
from bittrue.simulator import probes
from bittrue.simulator.compare import comparison
from bittrue.simulator.compare.results import Comparison


def compare_captured(captured: Captured, batches: Iterable[values.Batch], against: PathLike | None) -> Comparison:
    if against is not None:
        return comparison.compare(captured, batches, [comparison.open_file(against, captured)])
    candidates, refusals = comparison.every_exact_form(captured)
    result = comparison.compare(captured, batches, candidates)
    result.notes += refusals
    return result


def compare(model: nn.Module, example: Any, against: PathLike | None = None, *, inputs: Any = None) -> Comparison:
    """Simulate mode against a file, or against every exact mode and engine. There is no tolerance.

    `inputs` is a batch or an iterator of batches. The default is the example, with extreme and seeded random inputs.
    """
    batch = values.as_example(example)
    shapes = values.shapes_of(batch)
    batches: Iterable[values.Batch] = [batch, probes.standard(shapes)]
    if inputs is not None:
        batches = (values.as_batch(x, shapes) for x in (inputs if isinstance(inputs, Iterator) else [inputs]))
    return compare_captured(capture(model, shapes), batches, against)
