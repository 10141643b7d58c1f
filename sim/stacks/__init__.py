"""Serving engines by release: their defaults, their rules and the names of their flags."""
