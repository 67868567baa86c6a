"""The C code around a network on a board. No torch.

A `Program` (in `program`) says what the code must do, and `sources` turns it into files. Each of these writes one part:

    encode        from the float model's input, or a sensor's readings, to the network's
    readings      the network's integer for each reading of a sensor, with no floating point
    decode        from the device's outputs to the float model's
    host_calls    the float model's last calls, such as a softmax
    max7800x      loading, running and unloading the accelerator
    tflite_micro  the model as an array, and its interpreter
    selftest      golden vectors, from raw inputs on

Every rearrangement of values is a `Selection` (in `selection`), which `loops` writes as nested loops. `c_text` has the
small pieces of C, and `names` the rule for the prefix of all symbols.
"""
