"""How a TFLite model fares on the other builds of tflite-micro: where they compute differently, and what they give."""
