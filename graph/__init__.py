"""Integer networks as plain data: operations, shapes, value ranges and devices. No torch."""
