"""Writes the command that starts one replica, on each engine."""
