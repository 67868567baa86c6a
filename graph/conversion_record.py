"""What a converted model remembers of its float model, so that its data is never guessed from the values.

`convert` writes the record into its folder, and exports and descriptions of the model inherit it. Text files hold it as
sentences in their opening comment, and ONNX and TFLite files as metadata entries.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from bittrue.files import values
from bittrue.files.values import Array
from bittrue.graph.encoding import Encoding, HostCall, Move

# The name of a metadata entry in every export of a converted model
ENCODED_INPUTS = "bittrue.encoded_inputs"
# The name of the metadata entry that holds the encoding as JSON, and how the line that does starts in a text file
ENCODING_ENTRY = "bittrue.encoding"
ENCODING_LINE = "Encoding: "

_CHANGES_WINNER_ENTRY = "bittrue.decode_changes_winner"
_CHANGES_WINNER_SENTENCE = "Its decode may change which class wins."
_HOST_CALLS_ENTRY = "bittrue.decode_has_host_calls"

# Calls on the host after which the class with the largest score is still the predicted one
KEEP_WINNER = frozenset(
    {"softmax", "log_softmax", "sigmoid", "logsigmoid", "tanh", "softplus", "softsign", "exp", "log"}
    | {"elu", "selu", "celu", "normalize", "argmax"}
)


def _keeps_winner(step: HostCall | Move) -> bool:
    """The classes are on the first axis. A negative option, such as an `alpha`, would reverse their order."""
    if not isinstance(step, HostCall) or step.part or step.name not in KEEP_WINNER or step.options.get("axis", 0) != 0:
        return False
    return not any(isinstance(option, int | float) and option < 0 for option in step.options.values())


class CalibrationKind(Enum):
    """What numbers the float model's data has, as its calibration showed. The value is the stored wording."""

    INT8 = "whole numbers in -128..127"
    INTEGERS = "whole numbers beyond -128..127"
    FRACTIONS = "fractions"

    @classmethod
    def of(cls, inputs: Iterable[Array]) -> "CalibrationKind":
        """`inputs` has the calibration data for each of the float model's inputs."""
        arrays = list(inputs)
        if any((array != np.floor(array)).any() for array in arrays):
            return cls.FRACTIONS
        if any(values.as_bytes(array) is None for array in arrays):
            return cls.INTEGERS
        return cls.INT8

    @property
    def sentence(self) -> str:
        return f"It was calibrated on {self.value}."

    @property
    def metadata_name(self) -> str:
        return f"bittrue.calibrated_on_{self.name.lower()}"


@dataclass(frozen=True)
class ConversionRecord:
    calibration: CalibrationKind | None  # None for a conversion of release 0.1.0, and for one without calibration
    decode_keeps_winner: bool  # whether the largest value of the first output is known to be the predicted class
    # Whether the host has calls to make on the first output. Only a standard int8 model records this: its outputs have
    # scales, so that they pass for the float model's numbers even without `decode`.
    has_host_calls: bool = False
    # None if only the code in a `model.py` tells it, or if it was lost in an export of an earlier release
    encoding: Encoding | None = None

    @classmethod
    def of_encoding(cls, calibration: CalibrationKind | None, encoding: Encoding) -> "ConversionRecord":
        """For an encoding that has the model's outputs too."""
        first = encoding.outputs[0]
        keeps_winner = all(map(_keeps_winner, first.host)) and KEEP_WINNER.issuperset(first.left_out)
        is_rising = first.scale is None or first.scale > 0
        return cls(calibration, keeps_winner and is_rising, bool(first.host or first.left_out), encoding)

    def sentences(self) -> list[str]:
        """The record, for the opening comment of a text file."""
        sentences = [] if self.calibration is None else [self.calibration.sentence]
        if not self.decode_keeps_winner:
            sentences.append(_CHANGES_WINNER_SENTENCE)
        return sentences

    def metadata(self) -> dict[str, str]:
        """The record, as the entries of an ONNX or TFLite file."""
        names = [ENCODED_INPUTS]
        if self.calibration is not None:
            names.append(self.calibration.metadata_name)
        if not self.decode_keeps_winner:
            names.append(_CHANGES_WINNER_ENTRY)
        if self.has_host_calls:
            names.append(_HOST_CALLS_ENTRY)
        entries = dict.fromkeys(names, "true")
        if self.encoding is not None:
            entries[ENCODING_ENTRY] = self.encoding.to_text()
        return entries

    @classmethod
    def found_in(cls, content: bytes) -> "ConversionRecord":
        """From the content of a converted model's file, in either form. The encoding is left to the importers."""

        def has(sentence: str, metadata_name: str) -> bool:
            return sentence.encode() in content or metadata_name.encode() in content

        calibration = next((kind for kind in CalibrationKind if has(kind.sentence, kind.metadata_name)), None)
        changes_winner = has(_CHANGES_WINNER_SENTENCE, _CHANGES_WINNER_ENTRY)
        return cls(
            calibration, decode_keeps_winner=not changes_winner, has_host_calls=_HOST_CALLS_ENTRY.encode() in content
        )
