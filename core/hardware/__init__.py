"""GPU profiles: a datasheet, and the constants that were fitted to measurements."""
