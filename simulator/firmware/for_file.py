"""The job for a TFLite file, which tflite-micro runs whole, with any float operators at its end."""

from bittrue.exporter.firmware import tflite_micro
from bittrue.exporter.firmware.program import ModelOutput, Program
from bittrue.exporter.firmware.selection import Selection
from bittrue.files import listing
from bittrue.files.tflite.model import Tensor
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import without_batch_axis
from bittrue.graph.encoding import Encoding, OutputDecoding
from bittrue.graph.model import Model
from bittrue.simulator.builds.hazards import hazards_of
from bittrue.simulator.firmware.job import Job, encoding_of_conversion
from bittrue.targets.tflite_micro.target import MicroBuild


def _decoding_of(tensor: Tensor) -> OutputDecoding:
    """Floats, truth values and indices have no scale, even where the file states one."""
    shape = without_batch_axis(tensor.shape)
    if not tensor.scale or tensor.dtype in ("float32", "bool"):
        return OutputDecoding(shape, scale=None)
    return OutputDecoding(shape, tensor.scale, tensor.zero_point)


def job_for(model: Model, content: bytes, build: MicroBuild, subject: str) -> Job:
    network = read_network(content)
    if model.conversion is not None:
        encoding = encoding_of_conversion(model)
    else:
        inputs = Encoding.of_ports(model.graph, "away").inputs
        encoding = Encoding(inputs, tuple(map(_decoding_of, network.outputs)))
    outputs = [ModelOutput(Selection.whole(decoding.shape, index)) for index, decoding in enumerate(encoding.outputs)]
    program = Program(subject, encoding, tflite_micro.device_outputs(network), tuple(outputs), has_own_order=False)
    runtime = tflite_micro.runtime(program, content, network, build, model.has_state)
    notes = []
    if model.tail is not None:
        notes.append(
            f"The file ends in float operators ({listing(dict.fromkeys(model.tail.calls))}). tflite-micro computes "
            "those, and their last bits may differ from bittrue's."
        )
    defects = [hazard for hazard in hazards_of(model) or () if not hazard.is_simulated]
    if defects:
        libraries = listing(dict.fromkeys(place for hazard in defects for place in hazard.where))
        layers = listing(dict.fromkeys(hazard.layer for hazard in defects))
        notes.append(f"Some kernels ({libraries}) stop on {layers} or get that wrong. bittrue inspect gives remedies.")
    return Job(model, program, runtime, tuple(notes))
