"""Reads pasted commands as text. Nothing here runs them."""
