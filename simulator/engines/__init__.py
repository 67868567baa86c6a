"""What runs a model or a file."""
