"""The names of the intervals that the study compares."""

KSOS = "kSoS"
SYMMETRIC = "symmetric kSoS"
CONTROL = "symmetric kSoS on fewer rows"
UNTUNED = "kSoS at the least width weight"
HSIC = "kSoS by HSIC"
CONSTANT = "constant"
SHIFTED = "asymmetric constant"
FOREST = "quantile forest"
GP = "GP"
VARYING_GP = "heteroscedastic GP"

RIVALS = {
    "untuned": UNTUNED,
    "hsic": HSIC,
    "constant": CONSTANT,
    "asymmetric-constant": SHIFTED,
    "forest": FOREST,
    "gp": GP,
    "heteroscedastic-gp": VARYING_GP,
}
"""The arms that a scenario may add, by its names for them."""
