"""`bittrue.compare`."""

from collections.abc import Iterable, Iterator
from typing import Any

from bittrue.files import PathLike, values
from bittrue.simulator import probes
from bittrue.simulator.compare import comparison
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.loading.objects import AnyModel, as_model, example_for


def compare(model: AnyModel, example: Any, against: PathLike | None = None, *, inputs: Any = None) -> Comparison:
    """Simulate mode against a file, or against every exact mode and engine. There is no tolerance.

    `inputs` is a batch or an iterator of batches. The default is the example, with extreme and seeded random inputs.
    """
    opened = as_model(model, batch := example_for(model, example))
    batches: Iterable[values.Batch] = [batch, probes.default_inputs(opened)]
    if inputs is not None:
        given = inputs if isinstance(inputs, Iterator) else [inputs]
        batches = (values.as_batch(x, opened.input_shapes, opened.input_types) for x in given)
    return comparison.compare(opened, batches, against)
