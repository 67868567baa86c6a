"""LiteRT, as an engine and for files."""
