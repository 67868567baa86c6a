"""Reading users' files: checkpoints, model files, descriptions, TFLite and ONNX files, and data."""
