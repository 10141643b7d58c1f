"""The five stages of a run, a module each: read, expand, execute, summarize, store. Start at `run`."""
