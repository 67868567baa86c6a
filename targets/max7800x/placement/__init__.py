"""Whether the generator builds a description, and whether the chip then computes what it says."""
