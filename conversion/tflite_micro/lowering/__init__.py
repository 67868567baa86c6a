"""Writing a float graph as int8 TFLite operators. `whole_graph.lower` calls a rule for each node.

The float graph has its channels first, and TFLite's kernels want them last. So each result is kept as a `LaidOut`: a
tensor of the file, and the position in it of each of the node's values. A reshape or a transposition changes only those
positions, and values are moved only when an operator needs them in another order.
"""
