"""What the language-model methods share: their settings, their data, and batched decoding."""
