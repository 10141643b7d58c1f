"""Applies a format to a model's layers."""
