"""The `calibration` study: fits a GPU profile to kernel tables, timed steps and whole runs."""
