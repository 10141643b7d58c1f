"""A training step on a cluster: the layouts that fit, and the time of each. Start at `search.py`."""
