"""From a path that a user names to arrays of inputs and labels. `reader.py` has the table of formats.

Only `.pt` files and datasets need torch, and only images need Pillow. Each is imported when such a file is read.
"""
