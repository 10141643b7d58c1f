"""The frame of a paper's study: its settings, its cells, and the comparison of its arms."""
