"""The chip layers, their training and their capture to a graph; and any graph as a trainable torch module."""
