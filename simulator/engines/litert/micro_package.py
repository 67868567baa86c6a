"""Which build of tflite-micro the installed `tflite-micro` package is."""

import re
from importlib import metadata

from bittrue.targets.tflite_micro.target import TFLITE_MICRO, TFLITE_MICRO_2026_10, MicroBuild

# The package's versions are its build times. These two are neighbours, and five multipliers changed between them.
_LAST_WITH_FLOAT32 = "0.dev20261012203412"
_FIRST_WITH_FLOAT64 = "0.dev20261013214400"
_VERSIONS = {TFLITE_MICRO: _LAST_WITH_FLOAT32, TFLITE_MICRO_2026_10: _FIRST_WITH_FLOAT64}
PACKAGED_BUILDS = tuple(_VERSIONS)  # no version of the package computes as any other device


def installed_version() -> str | None:
    try:
        return metadata.version("tflite-micro")
    except metadata.PackageNotFoundError:
        return None


def build_of(version: str) -> MicroBuild | None:
    """None for a version that is no build time, whose arithmetic is not known."""
    if not re.fullmatch(r"0\.dev\d{14}", version):
        return None
    return TFLITE_MICRO if version <= _LAST_WITH_FLOAT32 else TFLITE_MICRO_2026_10


def install_command(build: MicroBuild) -> str:
    """For one of the `PACKAGED_BUILDS`."""
    return f"pip install tflite-micro=={_VERSIONS[build]}"
