"""The `crossover` study: where exclusive batching overtakes mixed batching."""
