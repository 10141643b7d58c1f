"""Reads the precision of each matrix from a checkpoint's quantization config, as vLLM does."""
