"""A manifest's checksum. The pytest plugin needs it while collecting, so nothing heavy is imported here."""

import hashlib
import json
from typing import Any


def seal(manifest: dict[str, Any]) -> str:
    """Of the content rather than the bytes, so that line endings and a formatter's white space do not matter."""
    content = json.dumps({key: value for key, value in manifest.items() if key != "checksum"}, sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()
