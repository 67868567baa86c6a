"""Vectors for a standard int8 network, chosen for what they show at its outputs, since a board shows nothing else.

Nothing here imports torch.
"""
