"""What a chip layer computes in each mode."""
