"""ONNX files as graphs: bittrue's own exports, and in `quantized/` the quantized files of other tools."""
