"""Answer a JSON list of arguments for AIConfigurator's `cli_estimate`. Runs in NVIDIA's environment."""

import json
import logging
import sys
from typing import Any

from aiconfigurator.cli.api import cli_estimate


def estimate(arguments: dict[str, Any]) -> dict[str, Any]:
    """Use measured kernels alone, as it recommends, and its hybrid mode where they lack an entry."""
    for mode in ("SILICON", "HYBRID"):
        try:
            result = cli_estimate(**arguments, mode="agg", database_mode=mode)
        except Exception as error:  # Its refusals have no common type.
            refusal = f"{type(error).__name__}: {error}"
        else:
            return {
                "mode": mode,
                "database": f"{result.backend_name} {result.raw['version']}",
                "clients": int(result.raw["concurrency"]),
                "throughput": result.raw["tokens/s"],  # output tokens, of the whole deployment
                "mean_tpot": result.tpot,
                "mean_ttft": result.ttft,
            }
    return {"reason": refusal}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(json.dumps([estimate(arguments) for arguments in json.load(sys.stdin)]))
