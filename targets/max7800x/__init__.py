"""The MAX78000 and MAX78002: their limits, and the files that their vendor's code generator reads and writes.

The *generator* (ai8xize.py) makes firmware from a quantized checkpoint and a *description*, a YAML file that lists the
chip's layers. Nothing here needs torch.

The chips:
    devices           one table of limits for each chip
    stored_weights    weights and biases as a quantized checkpoint stores them

Whether a graph is within those limits:
    stages            the graph's nodes, grouped into the layers that the chip counts
    layer_limits      the limits on a single operation
    fit               all limits together, with those on memory and on the whole network

Descriptions:
    description       the data model
    description_keys  the keys, and how each one's value is read
    description_file  the reader
    described         a model that was built from a description
    placement/        whether a description's masks and offsets make the chip compute what it says

What the generator writes:
    firmware/         its sample input and known answer, and what the firmware prints
"""
