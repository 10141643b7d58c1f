"""What a run keeps on disk: its folder of results, and the cells from which it resumes."""
