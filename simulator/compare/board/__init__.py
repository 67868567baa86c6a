"""A board's results: reading them from a log or a dump, comparing them, and naming the cause of a mismatch."""
