"""NVIDIA's DynoSim and AIConfigurator, in an environment of their own (about 720 MB) under build/."""

import subprocess
import sys
from pathlib import Path

ENVIRONMENT = Path(__file__).resolve().parents[1] / "build/dynosim"
OFFLINE = {"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"}
"""Environment variables that keep both tools off the network."""


def installed_python(environment: Path = ENVIRONMENT) -> Path:
    """Return the environment's Python, after installing the tools if that has not been done."""
    python = environment / "bin/python"
    if not (environment / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        # Other pairs of versions fail on a schema mismatch.
        for packages in (
            ["aiconfigurator==0.12.0"],
            ["--no-deps", "ai-dynamo==1.5.0", "ai-dynamo-runtime==1.5.0"],
        ):
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (environment / "ready").touch()
    return python
