"""What bittrue calls the layers of a TFLite file: by the operator's index and kind, as in `3_conv_2d`."""

import json

from bittrue.files.tflite.metadata import INDICES_ENTRY
from bittrue.files.tflite.model import Network, Operator

_LONGEST_SHOWN = 80  # of a tensor's name


def operator_indices(network: Network) -> list[int]:
    """Each operator's place in the file, or for an export the place that it had in its source."""
    if INDICES_ENTRY in network.metadata:
        indices = [int(index) for index in json.loads(network.metadata[INDICES_ENTRY].tobytes())]
        # Another tool may have edited the file since, and kept its metadata.
        if len(set(indices)) == len(indices) == len(network.operators):
            return indices
    return list(range(len(network.operators)))


def layer_names(index: int, operator: Operator) -> list[str]:
    """One for each of the operator's results."""
    name = f"{index}_{operator.kind.lower()}"
    if len(operator.outputs) == 1:
        return [name]
    return [f"{name}_{part}" for part in range(len(operator.outputs))]


def describe(index: int, operator: Operator) -> str:
    """How a message refers to the operator."""
    result = operator.outputs[0].name[:_LONGEST_SHOWN] if operator.outputs else ""
    return f"operator {index} ({operator.kind}, which gives '{result}')"
