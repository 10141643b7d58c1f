"""Rebuilds published PyTorch steps, fits the step estimate to them, and scores it on sources left out."""
