"""Plain float torch models, as chip layers: trace, reading, fusing, scaling, assembly."""
