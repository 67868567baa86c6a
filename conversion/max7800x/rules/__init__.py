"""The reading rules of a MAX7800x. They express convolutions and pooling in the few geometries that the chip has."""
