"""Bit-exact conversion, simulation, export and testing of quantized networks: MAX7800x, tflite-micro and ONNX Runtime.

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bittrue import ai8x, ai8x_blocks, golden, precision, testing
    from bittrue._compare import compare
    from bittrue._convert import convert
    from bittrue._describe import describe
    from bittrue._diff import diff
    from bittrue._evaluate import evaluate
    from bittrue._export import export
    from bittrue._firmware import firmware
    from bittrue._inspect import inspect
    from bittrue._load import load
    from bittrue._prepare_qat import prepare_qat
    from bittrue._quantize import quantize
    from bittrue._sensitivity import sensitivity
    from bittrue._simulator import Simulator
    from bittrue._trainable import trainable
    from bittrue.files import BittrueError, BittrueWarning
    from bittrue.graph.encoding import Encoding

__version__ = "0.4.0"

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it once, so it must precede any import of that

__all__ = [
    "BittrueError",
    "BittrueWarning",
    "Encoding",
    "Simulator",
    "ai8x",
    "ai8x_blocks",
    "compare",
    "convert",
    "describe",
    "diff",
    "evaluate",
    "export",
    "firmware",
    "golden",
    "inspect",
    "load",
    "precision",
    "prepare_qat",
    "quantize",
    "sensitivity",
    "testing",
    "trainable",
]

_MODULES = ("ai8x", "ai8x_blocks", "golden", "precision", "testing")
_CLASSES = {"BittrueError": "files.errors", "BittrueWarning": "files.errors", "Encoding": "graph.encoding"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'bittrue' has no attribute '{name}'")
    if name in _MODULES:
        return importlib.import_module(f"bittrue.{name}")
    # A function lives in a module of its name with an underscore. Without that, importing the module would hide it.
    home = _CLASSES.get(name, f"_{name.lower()}")
    return getattr(importlib.import_module(f"bittrue.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
