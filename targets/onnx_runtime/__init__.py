"""ONNX Runtime's CPU provider as a target: its row of data, and the constants that its integer kernels form."""
