"""The `serving` study: one server under one workload, with its throughput, latency and load."""
