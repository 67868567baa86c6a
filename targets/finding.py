"""Targets by name."""

from bittrue.files import InputError, choose
from bittrue.graph.target import Target
from bittrue.targets.max7800x.devices import DEVICES, find_device
from bittrue.targets.onnx_runtime.target import ONNX_RUNTIME
from bittrue.targets.tflite_micro.target import BUILDS


def find_target(name: str | int) -> Target:
    try:
        return find_device(name)
    except InputError:
        return choose("device", name, {target.name: target for target in (*DEVICES, *BUILDS.values(), ONNX_RUNTIME)})
