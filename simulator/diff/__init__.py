"""A model against its network description."""
