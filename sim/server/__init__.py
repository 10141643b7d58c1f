"""From an engine's settings to a server: its splits over GPUs, its drafter and its memory."""
