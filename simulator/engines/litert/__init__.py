"""TFLite runtimes: LiteRT as an engine and for files, and tflite-micro for standard int8 files."""
