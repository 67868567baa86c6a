"""How many vectors a golden set may hold. The command line's help shows that, so nothing heavy is imported."""

from numbers import Integral

from bittrue.files import InputError

MOST_VECTORS = 1024


def require_count(vectors: object) -> None:
    if not isinstance(vectors, Integral) or not 1 <= int(vectors) <= MOST_VECTORS:
        raise InputError(f"vectors is {vectors!r}, and a golden set holds 1 to {MOST_VECTORS:,}.")
