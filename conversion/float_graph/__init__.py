"""The float graph: a float model as nodes that a target can compute, before any scale is chosen.

The graph runs in float32 with torch, and must give what the model gives after every rewrite. Its tensors have their
channels first, as torch's do. Shapes and axes leave out the batch axis, unless a tensor holds a whole batch.
"""
