"""The result files of benchmark tools, each turned into records that no simulator is needed to read."""
