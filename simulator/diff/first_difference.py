"""Run a description and its model on the same inputs, and find the first pair of layers whose values differ."""

import math
from collections.abc import Iterable

from bittrue.files.values import Batch, split
from bittrue.graph import interpreter
from bittrue.simulator.compare.results import TensorResult
from bittrue.simulator.diff.matching import Matching
from bittrue.simulator.diff.result import FirstDifference

_VALUES_IN_MEMORY = 2**22  # the interpreter keeps every tensor, so batches are cut to about this many values


def find_first_difference(matching: Matching, batches: Iterable[Batch]) -> tuple[int, FirstDifference | None]:
    """The number of inputs that were run, and the first pair that differs on any of them."""
    description = matching.lowered.graph
    model = matching.model
    values_per_input = sum(math.prod(value.shape) for graph in (model, description) for value in graph.values.values())
    rows = max(1, _VALUES_IN_MEMORY // values_per_input)
    results = [TensorResult(pair.described.name, "layer") for pair in matching.pairs]
    count = 0
    for batch in batches:
        for piece in split(batch, rows):
            described_tensors = interpreter.run(description, piece)
            modelled_tensors = interpreter.run(model, piece)
            for pair, result in zip(matching.pairs, results):
                actual = described_tensors[pair.described.name]
                expected = modelled_tensors[pair.modelled.name]
                if actual.size == expected.size:
                    result.add(expected.reshape(actual.shape), actual, count)
            count += len(piece[0])
    if count == 0:
        return 0, None
    for pair, result in zip(matching.pairs, results):
        differs_in_size = not result.compared
        if result.differing or differs_in_size:
            return count, FirstDifference(
                layer=matching.lowered.origins[pair.described.name],
                model_layer=pair.model_layer,
                shape=pair.described.value.shape,
                model_shape=pair.modelled.value.shape,
                values=result,
            )
    return count, None
