"""Reading a torch model: one forward pass is traced, and a rule turns each call into nodes of the float graph."""
