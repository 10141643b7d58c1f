"""The `plan` study: the cheapest deployment that serves some traffic within latency targets."""
