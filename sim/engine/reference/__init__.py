"""The readable engine, in SimPy: the definition of every result. Start at `rank`, then read `replica`."""
