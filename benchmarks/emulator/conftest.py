"""Prints the benchmark's ratios, and makes the exit status 1 if one misses its target."""

import math
import statistics

import pytest

# The time of the first job over that of the second, with its least and its most allowed.
RATIOS = (
    ("torchao eager", "mixfp4", 25, math.inf),
    ("mixfp4", "mixfp4, two threads", 1.7, math.inf),
    ("torchao compiled", "mixfp4", 0, math.inf),
    ("mixfp4", "memory copy", 0, math.inf),
    ("ordered GEMM", "float32 matmul", 0, 10),
    ("exact GEMM", "float32 matmul", 0, 10),
)
SECONDS = pytest.StashKey[dict]()


@pytest.fixture(autouse=True)
def record(request):
    benchmark = request.getfixturevalue("benchmark") if "benchmark" in request.fixturenames else None
    yield
    if benchmark is not None and benchmark.stats is not None:
        seconds = request.config.stash.setdefault(SECONDS, {})
        seconds.setdefault(benchmark.params["job"], []).append(benchmark.stats["median"])


def ratios(config):
    seconds = config.stash.get(SECONDS, {})
    for slow, fast, least, most in RATIOS:
        if each := [a / b for a, b in zip(seconds.get(slow, []), seconds.get(fast, []), strict=False)]:
            median = statistics.median(each)
            met = least <= median <= most
            target = f"at least {least}" if least else f"at most {most}" if most < math.inf else ""
            verdict = f"; target {target}: {'met' if met else 'MISSED'}" if target else ""
            yield met, f"{slow} / {fast}: {median:.2f} (passes {min(each):.2f} to {max(each):.2f}){verdict}"


def pytest_sessionfinish(session):
    if not session.exitstatus and not all(met for met, _ in ratios(session.config)):
        session.exitstatus = 1


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("measured: medians over the passes")
    for job, seconds in config.stash.get(SECONDS, {}).items():
        terminalreporter.line(f"{job:<28}{1e3 * statistics.median(seconds):10,.1f} ms")
    for _, line in ratios(config):
        terminalreporter.line(line)
