"""What the settings, the library and the report share. Importing this loads no torch."""

METHODS = {
    "ace": "ACE",
    "tempered": "the tempered explorer",
    "ace-even": "ACE at w = ½",
    "teacher": "Adaptive Teachers",
    "novelty": "the novelty bonus",
    "epsilon": "ε-greedy TB",
    "tb": "TB",
    "ace-paper": "the paper's ACE",
}
ONE_NETWORK = ("epsilon", "tb")
LIFTED = ("ace", "tempered", "ace-even")
"""The default and its ablations. They alone lift log Z, because the lift can cost a baseline modes."""
BACKWARD_POLICIES = ("uniform", "learned")
BYTES = ("00000000", "11111111", "11110000", "00001111", "00111100")
PLACES = {"own": "your environment", "knapsack": "the knapsack", "grid": "the grid", "bits": "bit sequences"}
"""The first of these that runs has the headline."""
CONTROL = "control"
"""The tempered explorer, with more evaluations."""
DRAWS = 2000
BEST_OBJECTS = 100
