"""From what a user names or passes to a `Model`, with its runtime attached. Only code and checkpoints need torch.

`sources.py` is the way in for a model that is named by a file, and `objects.py` for one that is passed in Python.
"""
