"""The numpy emulator: the definition of every result, written to be read."""
