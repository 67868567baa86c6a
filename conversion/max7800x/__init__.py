"""Conversion for the MAX78000 and MAX78002."""
