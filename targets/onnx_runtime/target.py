"""The device that a quantized ONNX file is computed for."""

from dataclasses import dataclass

from bittrue.graph.target import Target


@dataclass(frozen=True, kw_only=True)
class OnnxRuntime(Target):
    """What ONNX Runtime computes on an x86 CPU with VNNI, when every group of operators runs as an integer kernel.

    An int8 activation counts as uint8 with 128 added, since the runtime then has a kernel for every group.
    """

    has_simulate_mode: bool = False
    channel_axis: int | None = None
    quantizes_ties_to_even: bool = True
    has_ports_of_float_model: bool = True


ONNX_RUNTIME = OnnxRuntime(name="onnxruntime")
