"""What a module that stands for a file can tell the reader, beyond the torch calls that it makes."""

from torch import Tensor, nn

_SCALES = "quantization_scales"


class NamedModule(nn.Module):
    """A module that messages call by a name of its own, such as that of an ONNX file or of one of its nodes."""

    def __init__(self, display_name: str) -> None:
        super().__init__()
        self.display_name = display_name


def attach_scales(weight: Tensor, scales: Tensor) -> None:
    """Record on a weight the scale with which a file has quantized each of its output channels."""
    vars(weight)[_SCALES] = scales


def attached_scales(weight: Tensor) -> Tensor | None:
    return vars(weight).get(_SCALES)
