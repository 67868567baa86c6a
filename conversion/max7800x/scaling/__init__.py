"""Choosing the range of each tensor and the scale of the weights of each layer."""
