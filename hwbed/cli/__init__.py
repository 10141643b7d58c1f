"""The `hwbed` command."""
