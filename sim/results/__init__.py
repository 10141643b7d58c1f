"""A finished simulation, and how far to trust it."""
