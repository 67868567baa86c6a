"""Checkpoints, samples, model files, descriptions and plain torch models in; chip layers out."""
