"""Conversion for tflite-micro, to a standard int8 TFLite file."""
