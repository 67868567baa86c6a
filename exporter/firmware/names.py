"""The name that prefixes every symbol and macro of generated C, and that its files have."""

import re

from bittrue.files import InputError
from bittrue.files.paths import WINDOWS_DEVICES

DEFAULT_NAME = "net"

_MOST_CHARACTERS = 40
# NAME.h would hide a header of the C library or of the vendor's generator, or NAME_init would be one of its functions.
_TAKEN = """
    alloca assert complex ctype endian errno features fenv float inttypes iso646 limits locale malloc math memory newlib
    reent sched setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string strings
    tgmath threads time uchar unistd wchar wctype
    cnn main mxc sampledata sampleoutput softmax weights
"""


def require_name(name: object) -> str:
    """C reserves names that start with an underscore, and C++ those with two in a row."""
    is_identifier = isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name)
    if not isinstance(name, str) or not is_identifier or len(name) > _MOST_CHARACTERS:
        raise InputError(
            f"--name {name!r}: cannot start a C identifier. Give up to {_MOST_CHARACTERS} ASCII letters and digits, "
            "with a letter first and single underscores between them, as in --name wake_word."
        )
    if name.lower() in _TAKEN.split() or re.fullmatch(WINDOWS_DEVICES, name.lower()):
        raise InputError(
            f"--name {name}: is taken by the C library, the vendor's generator or the file system. "
            f"Give another, such as --name {name}_net."
        )
    return name
