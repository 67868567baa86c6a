"""Choosing the inputs that expose the most faults."""
