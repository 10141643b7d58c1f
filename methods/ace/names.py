"""What the settings, the library and the report share. Importing this loads no torch."""

METHODS = {
    "ace": "ACE",
    "tempered": "the tempered explorer",
    "teacher": "Adaptive Teachers",
    "novelty": "the novelty bonus",
    "epsilon": "ε-greedy TB",
    "tb": "TB",
}
ONE_NETWORK = ("epsilon", "tb")
BACKWARD_POLICIES = ("uniform", "learned")
