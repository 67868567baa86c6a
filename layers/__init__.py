"""The constrained layers, their training, and their capture to a graph."""
