"""The arena of a TFLite file: the one block of RAM in which tflite-micro keeps all that it needs to run the file.

`estimate.py` goes through the runtime's allocations in their order. It asks `kernels.py` what each operator requests,
and `planner.py` where the tensors go. `allowance.py` sizes the arena of generated code, with or without an estimate.
"""
