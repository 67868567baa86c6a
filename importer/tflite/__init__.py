"""Standard int8 TFLite files as graphs.

`reading.py` walks the file, and has the table with a function for each operator. Such a function adds the layer's
body through a `LayerBuilder`.
"""
