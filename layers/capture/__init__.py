"""From a module of chip layers to its graph, and running the module in its place."""
