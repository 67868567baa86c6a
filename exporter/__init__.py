"""ONNX and TFLite files from chip layers and their graph."""
