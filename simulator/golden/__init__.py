"""Golden vectors: choosing them, storing them, and checking a model against them."""
