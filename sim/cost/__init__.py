"""The time of one engine step, and the memory that it has. Start at `step`."""
