"""The checks of `run.py gpu` that use torch: each study beside its run on the CPU, and the step estimate."""
