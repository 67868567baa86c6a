"""ONNX modes `integer`, `full` and `simplified`."""
