"""What conversion does otherwise for standard int8, whose kernels take any stride and padding."""
