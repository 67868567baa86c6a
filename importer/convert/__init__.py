"""Plain float torch models, as chip layers.

trace -> reading -> fusing -> ties, statistics, scaling -> assembly -> a program, which is run or written as source.
"""
