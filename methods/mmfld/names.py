"""What the library and the study share, without torch."""

SCHEMES = {"stable": "stable (ours)", "euler": "Euler (the paper's)", "projected": "projected"}
"""Each scheme's name, and its label."""
NEAR = 1e-3
"""A particle with a smaller margin is near the boundary."""
TRAPPED_SHARE = 1e-3
"""No minimiser has mass on the boundary, so more than this share there is a scheme's fault."""
CONTROL = "control"
"""The study's arm that is the stable step, with a known handicap."""
