"""The numba emulator: the reference's bytes, fast."""
