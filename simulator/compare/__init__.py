"""Engines and files against simulate mode."""
