"""The manual's table of TFLite operators and types is the importer's."""

from pathlib import Path

from bittrue.importer.tflite.operators import READERS

MANUAL = Path(__file__).parent.parent / "docs" / "tflite-micro.md"
HEADING = "| operators | types |\n|---|---|\n"


def wanted_table():
    """Operators that take the same types share a row. Other tests change the order of `READERS`, so it is sorted."""
    rows = {}
    for kind, signatures in sorted(READERS.items()):
        rows.setdefault("; ".join(sorted(signatures, key=lambda text: (len(text), text))), []).append(f"`{kind}`")
    return HEADING + "".join(f"| {', '.join(kinds)} | {types.replace('->', '→')} |\n" for types, kinds in rows.items())


def test_the_manual_lists_every_operator_with_its_types():
    assert f"\n\n{wanted_table()}\n" in MANUAL.read_text("utf-8"), f"{MANUAL.name} needs this table:\n{wanted_table()}"
