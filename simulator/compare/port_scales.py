"""Whether a file gives its inputs and outputs the model's scales and zero points.

Equal integers do not show that, and a file with another input scale gives other results for the same real data.

A standard int8 model has a scale for each integer port, and a file that states another one is a mismatch. A chip's
model has none. bittrue exports its ports with scale 1, so any other scale in such a file is a mismatch too. Another
tool's file may also use the units of the ai8x layers in training. Any further scale there cannot be checked.
"""

from collections.abc import Iterator

from bittrue.files import InputError, listing
from bittrue.graph.port_quantization import PortQuantization, Quantization
from bittrue.simulator.compare.results import Check
from bittrue.simulator.engines.file_runner import FileRunner
from bittrue.simulator.engines.litert.tflite_file import TFLiteFile

_UNSCALED = (Quantization(), Quantization(scale=0.0), Quantization(scale=1.0))
_TRAINING_UNITS = (Quantization(scale=2.0**-7), Quantization(scale=2.0**-14))  # of 8-bit and of wide results


def _by_port(quantization: PortQuantization) -> dict[str, Quantization]:
    inputs = {f"input{index}": port for index, port in enumerate(quantization.inputs)}
    outputs = {f"output{index}": port for index, port in enumerate(quantization.outputs)}
    return inputs | outputs


def _differences(expected: PortQuantization, stated: PortQuantization) -> Iterator[str]:
    expected_ports = _by_port(expected)
    for name, found in _by_port(stated).items():
        wanted = expected_ports.get(name, found)  # a surplus port is reported with the values
        if found.scale != wanted.scale:
            yield f"Its {name} has the scale {found.scale}, where {wanted.scale} is expected."
        if found.zero_point != wanted.zero_point:
            yield f"Its {name} has the zero point {found.zero_point}, where {wanted.zero_point} is expected."


def check_standard_int8(check: Check, expected: PortQuantization, file: FileRunner) -> None:
    """Add to `check` where the file's ports are not quantized as `expected`."""
    try:
        stated = file.port_quantization()
    except InputError:  # an edited export, whose values are still worth reporting
        stated = None
    if stated is not None:
        check.faults += _differences(expected, stated)
    elif file.is_own_export:
        check.unchecked.append("It does not tell the scales of its inputs and outputs. Export it again.")
    else:
        check.notes.append("The file states no scales for its inputs and outputs, so it has none that could differ.")


def check_chip(check: Check, file: FileRunner) -> None:
    """Add to `check` where a file that stands for a chip's model gives its ports a scale of its own."""
    if not isinstance(file, TFLiteFile):  # ONNX has no scales on its ports
        return
    ports = _by_port(file.port_quantization())
    scaled = [name for name, port in ports.items() if port not in _UNSCALED]
    unexplained = [name for name in scaled if ports[name] not in _TRAINING_UNITS]
    if file.is_own_export:
        for name in scaled:
            check.faults.append(
                f"Its {name} has the scale {ports[name].scale} and the zero point {ports[name].zero_point}, "
                "and was exported with 1 and 0."
            )
    elif unexplained:
        check.unchecked.append(
            f"The scale or zero point of {listing(unexplained)} is not the chip's, and the model has nothing to "
            "compare it with. To check the stored integers alone, run the file on a golden set's vectors, and give "
            "its results to bittrue golden check --outputs."
        )
    elif scaled:
        check.notes.append(f"The file gives {listing(scaled)} the scale that the ai8x layers have in training.")
