"""Accuracy, cost and quantization noise."""
