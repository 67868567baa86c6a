"""Calibration ahead of quantization-aware training."""
