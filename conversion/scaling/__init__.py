"""Choosing each tensor's range and each layer's weight scale."""
