"""Describes the blocks of a layer from a config: attention, recurrence and feed-forward."""
