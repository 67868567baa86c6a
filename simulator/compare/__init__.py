"""Comparing a model with engines, files and firmware, value by value and with no tolerance."""
