"""Exact rewrites of a graph or of one operation."""
