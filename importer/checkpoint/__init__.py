"""Reading checkpoints without running code, and quantizing them."""
