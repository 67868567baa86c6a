"""What is written from a model's graph: ONNX and TFLite files, descriptions, and the C code around a network."""
