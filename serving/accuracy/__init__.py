"""The `accuracy` study: the simulator against real vLLM runs."""
