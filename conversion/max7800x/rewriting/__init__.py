"""Rewriting the float graph until it holds only layers that the chip has, and as little glue as possible."""
