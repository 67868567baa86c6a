"""From the float model's torch calls to the float graph."""
