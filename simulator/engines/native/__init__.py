"""The default engine: a graph lowered to steps for the C kernels in kernels/."""
