"""Quantization that learns from a text: input scales, GPTQ, and a format for each layer. It needs torch."""
