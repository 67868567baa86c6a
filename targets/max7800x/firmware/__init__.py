"""The files that the generator writes, and what its firmware prints."""
