"""Language models as their configs describe them, and where those come from."""
