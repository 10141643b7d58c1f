"""Runs shipped scenarios in full, and copies what the docs show into results/reference/."""

import shutil
import sys
import tempfile
from pathlib import Path

import hwbed
from hwbed import catalog, pool

REFERENCE = Path(__file__).resolve().parents[1] / "results/reference"


def remake(name: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        results = hwbed.run(name, out=scratch, jobs=pool.default_jobs())
        print(f"{name}: {results.conclusion}", *results.failures, sep="\n")
        if not results.ok:
            print(results.claims.query("kind == 'check' and verdict != 'holds'").to_string())
            return False
        kept = ["claims.csv", *(f"tables/{table}.csv" for table in results.overview)]
        # A sweep is shown by its plots of the swept keys.
        charts = [chart.name for chart in results.charts]
        kept += [f"figures/{chart}.png" for chart in [c for c in charts if c.startswith("sweep_")] or charts]
        shutil.rmtree(REFERENCE / name, ignore_errors=True)
        (REFERENCE / name).mkdir(parents=True)
        for file in kept:
            shutil.copy(Path(scratch, file), REFERENCE / name)
    return True


if __name__ == "__main__":
    shipped = catalog.shipped_scenarios()
    if unknown := set(sys.argv[1:]) - set(shipped):
        print(
            f"error: {', '.join(unknown)} is not shipped. Choose from: {', '.join(shipped)}.", file=sys.stderr
        )
        sys.exit(2)
    passed = [remake(name) for name in sys.argv[1:] or shipped]
    sys.exit(0 if all(passed) else 1)
