"""Everything that a scenario can name, and the libraries under it."""
