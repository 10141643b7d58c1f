"""The `mixfp4` study: what 4-bit formats cost in accuracy, and what they gain in serving."""
