"""What the page can ask for, a module each. A job makes a scenario, runs its study, and returns data."""
