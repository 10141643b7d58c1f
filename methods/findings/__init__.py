"""Studies of the EB paper: its findings as claims, and what causes the crossover."""
