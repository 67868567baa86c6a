"""ONNX Runtime, as an engine and for files."""
