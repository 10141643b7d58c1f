"""Packed checkpoints in the compressed-tensors layout."""
