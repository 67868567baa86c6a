"""Users' files in: checkpoints, model files, descriptions and plain torch models."""
