"""The `compare` study: which of several servers wins, and where along one setting that changes."""
