"""The float graph: a float model as nodes that a target can compute, before any scale is chosen."""
