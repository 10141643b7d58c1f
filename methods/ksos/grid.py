"""What is tuned by default. The estimator and the study's settings share it, so it imports no library."""

import math

LENGTH_SCALES = (0.3, 1.0, 3.0, 10.0)
PENALTIES = (0.001, 0.03, 1.0, math.inf)
WIDTH_WEIGHTS = (10.0, 100.0, 1000.0)
CRITERIA = ("interval_score", "hsic")
