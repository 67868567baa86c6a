"""Standard int8 networks, as tflite-micro's reference kernels compute them."""
