"""Figures, numbers and tables for a reader."""
