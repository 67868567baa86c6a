"""Comparisons, rendered for CI servers and for people."""
