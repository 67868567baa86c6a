"""How many vectors a set may hold. The command line asks before it imports anything heavy."""

from numbers import Integral

from bittrue.files.errors import InputError

MOST_VECTORS = 1024


def require_count(vectors: object) -> None:
    if not isinstance(vectors, Integral) or not 1 <= int(vectors) <= MOST_VECTORS:
        raise InputError(f"vectors is {vectors!r}, and a golden set holds 1 to {MOST_VECTORS:,}.")
