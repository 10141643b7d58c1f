"""What every layer shares: the study contract, file readers, and GPU and model descriptions."""
