"""The ways to put a model on a GPU, which `plan` and `frontier` both try."""
