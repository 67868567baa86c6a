"""Errors, atomic writes, arrays and batches, and what ONNX files hold. No torch."""
