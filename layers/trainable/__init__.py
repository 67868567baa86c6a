"""Any graph in torch, with the device's exact values in the forward pass and straight-through gradients.

- `exact.py` has each operation's integer arithmetic, and `smooth.py` the real function that gives its gradient.
- `forward.py` runs a graph with both. It serves training, the engine `torch`, and the search for golden vectors.
- `stored.py` describes a file's weights, and rounds real ones to them. `module.py` makes an `nn.Module` of that.
- `tail.py` has the gradient of the float operators that follow the graph.
"""
