"""A network's layers and their cost, for every target, and for a MAX7800x whether it fits.

`inspecting.py` is the way in, and `result.py` has what it returns. `layers.py` reads a row from each of the graph's
layers. `chip.py` adds what only a chip has: fused layers, limits and a placement in memory. `arena.py` adds the memory
that tflite-micro needs. The hazards come from `simulator/builds/`.
"""
