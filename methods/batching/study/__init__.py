"""The three studies of the EB paper: `crossover`, `batching-paper` and `crossover-causes`."""
