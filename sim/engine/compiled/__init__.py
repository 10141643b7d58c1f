"""The default engine: the reference's results, from code that numba compiles."""
