"""Measures kernels, reads measurements, and fits the step cost's constants to them."""
