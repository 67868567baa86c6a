"""Mode `tflite`: the graph as a LiteRT flatbuffer of builtin operators. LiteRT is imported only when it is needed."""
