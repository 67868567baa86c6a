"""Engines, comparison, golden vectors and reports."""
