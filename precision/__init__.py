"""Number formats, rounding and straight-through functions."""
