"""Standard int8 TFLite files in."""
