"""The ONNX files that bittrue exported, read back as graphs."""
