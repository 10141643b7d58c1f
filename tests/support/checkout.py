"""Where the checkout is, and the folders that install as one package."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
