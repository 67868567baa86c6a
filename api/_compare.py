"""`bittrue.compare`."""

from typing import Any

from bittrue.files import PathLike
from bittrue.simulator import probes
from bittrue.simulator.compare import comparison
from bittrue.simulator.compare.results import Comparison
from bittrue.simulator.loading.objects import AnyModel, as_model, batches_for, example_for


def compare(model: AnyModel, example: Any, against: PathLike | None = None, *, inputs: Any = None) -> Comparison:
    """Simulate mode against a file, or against every exact mode and engine. There is no tolerance.

    `inputs` is a batch or an iterator of batches. The default is the example, with extreme and seeded random inputs.
    """
    batch = example_for(model, example)
    opened = as_model(model, batch)
    batches = [batch, probes.default_inputs(opened)] if inputs is None else batches_for(opened, inputs)
    return comparison.compare(opened, batches, against)
