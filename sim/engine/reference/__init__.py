"""The readable engine, in SimPy: the definition of every result. Start at `replica`."""
