"""What every method that runs as a workload shares: its study's shape, and the hardware view."""
