"""Errors, atomic writes, arrays and batches, and what ONNX files hold. No torch.

The errors and the paths, which nearly every module needs, are named here too. They import nothing slow.
"""

from bittrue.files.errors import *  # noqa: F403
from bittrue.files.paths import *  # noqa: F403
