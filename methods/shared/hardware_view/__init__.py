"""Estimates what a method's step would take on each GPU."""
