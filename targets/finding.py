"""Targets by name."""

from bittrue.graph.graph import Target
from bittrue.targets.max7800x.devices import find_device
from bittrue.targets.tflite_micro.target import TFLITE_MICRO


def find_target(name: str | int) -> Target:
    return TFLITE_MICRO if str(name).lower() == TFLITE_MICRO.name else find_device(name)
