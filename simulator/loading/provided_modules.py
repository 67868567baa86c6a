"""The modules that a user's model file may import by the vendor's names."""

import importlib
from types import ModuleType


def provided() -> dict[str, ModuleType]:
    """`ai8x` and `ai8x_blocks`.

    They are public modules, so they live in `api/`, above this folder. They are only handed on to the user's code.
    """
    return {
        "ai8x": importlib.import_module("bittrue.ai8x"),
        "ai8x_blocks": importlib.import_module("bittrue.ai8x_blocks"),
    }
