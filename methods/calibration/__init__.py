"""Fits the constants of the step cost to measurements: kernel tables, timed steps and whole runs."""
