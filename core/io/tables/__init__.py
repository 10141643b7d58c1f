"""Users' tables, as people really save them. Start at `reader`."""
