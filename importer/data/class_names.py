"""The classes that a user lists with `--classes`, for labels that are names."""

import os
from collections import Counter

from bittrue.files import MAX_TEXT_BYTES, InputError, existing, reading
from bittrue.files.labels import Classes


def read_classes(text: str) -> Classes:
    """`text` has the names with commas between them, or is the path of a file with one to a line."""
    if "," in text and not os.path.isfile(text):  # noqa: PTH113 (a long list is too long a name for Path.is_file)
        origin = "--classes"
        names = [name.strip() for name in text.split(",")]
    else:
        origin = text
        path = existing(text, "file of classes", MAX_TEXT_BYTES)
        with reading(path, "text in UTF-8"):
            names = [line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()]
    if "" in names or not names:
        raise InputError(f"{origin}: has an empty name. Give each class a name.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{origin}: has '{name}' {count} times. Give each class a name of its own.")
    return Classes(tuple(names), origin, "List each of the model's classes once.")
