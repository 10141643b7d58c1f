"""The three studies of the EB paper: `crossover`, `batching-paper` and `crossover-causes`."""

PAPER_STACK = "vllm-2025-12"
"""The stack of the paper's runs."""
