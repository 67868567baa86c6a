"""An ONNX file as a torch module, so that conversion reads it as it does any other model."""
