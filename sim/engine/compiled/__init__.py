"""The default engine: the reference's rules on arrays, compiled. Its files mirror the reference's."""
