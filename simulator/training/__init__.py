"""Opening an integer model for training: which of its file's constants can be trained, and how they are written back.

`layers/trainable/` has the module itself, which knows no format.
"""
