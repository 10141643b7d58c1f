"""The requests that a server gets: generated, or read from a trace."""
