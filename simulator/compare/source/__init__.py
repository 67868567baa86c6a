"""How far a converted TFLite file is from the quantized ONNX file that it came from. Start at `comparing.py`."""
