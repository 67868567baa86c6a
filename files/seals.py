"""Checksums that tell whether a file is still as bittrue wrote it. Line endings do not count in a text file."""

import hashlib

C_COMMENT = "/* {} */"
HASH_COMMENT = "# {}"
_LABEL = "Checksum as written: "


def with_unix_line_endings(text: bytes) -> bytes:
    """Version control may check a text file out with CRLF, which is no edit."""
    return text.replace(b"\r\n", b"\n")


def _seal_line(body: bytes, comment: str) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:16]
    return comment.format(_LABEL + checksum).encode() + b"\n"


def sealed(body: bytes, comment: str) -> bytes:
    """The text, which ends in a newline, with its checksum in a last line of the form `comment`."""
    return body + _seal_line(body, comment)


def has_seal(content: bytes) -> bool:
    """Whether the text was sealed, be it edited since or not."""
    return _LABEL.encode() in content


def is_intact(content: bytes, comment: str) -> bool:
    """Whether the text is what `sealed` returned."""
    text = with_unix_line_endings(content)
    body = text[: -len(_seal_line(b"", comment))]
    return text == sealed(body, comment)
