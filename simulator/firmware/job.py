"""What is known of a model before its C code is written."""

from dataclasses import dataclass

from bittrue.exporter.firmware.program import Program, Runtime
from bittrue.exporter.firmware.selection import Selection
from bittrue.files import UnsupportedError
from bittrue.graph.encoding import Encoding
from bittrue.graph.model import Model


@dataclass(frozen=True)
class OtherForm:
    """A model's description, from which a golden set may have been recorded too."""

    model: Model
    selections: list[Selection]  # where its outputs lie in the device's


@dataclass(frozen=True)
class Job:
    model: Model
    program: Program
    runtime: Runtime
    notes: tuple[str, ...] = ()
    other_form: OtherForm | None = None


def encoding_of_conversion(model: Model) -> Encoding:
    """Refuses a converted model whose `encode` or `decode` is known only as Python code."""
    if model.encoding is None:
        raise UnsupportedError(
            "the model's encode is Python code that was edited, or is for inputs of another shape, so C cannot follow "
            "it. Undo the edit, or convert the float model again. To change an encoding, edit only ENCODING."
        )
    if not model.encoding.outputs:
        raise UnsupportedError(
            "the model's decode is Python code that was edited, or is not for this file's outputs, so C cannot follow "
            "it. Name the converted folder as MODEL, with any description of your own in --description, and undo any "
            "edit of decode."
        )
    return model.encoding
