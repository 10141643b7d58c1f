"""Prints the benchmark's ratios, and makes the exit status 1 if one misses its target."""

import math
import statistics

import pytest

# The time of the first job over that of the second, with its least and its most allowed.
RATIOS = (
    ("torchao eager", "mixfp4", 25, math.inf),
    ("mixfp4", "mixfp4, two threads", 1.7, math.inf),
    ("control", "control, two threads", 0, math.inf),
    ("torchao compiled", "mixfp4", 0, math.inf),
    ("mixfp4", "memory copy", 0, math.inf),
    ("ordered GEMM", "float32 matmul", 0, 10),
    ("exact GEMM", "float32 matmul", 0, 10),
)
PASSES = pytest.StashKey[dict]()


@pytest.fixture(autouse=True)
def record(request):
    benchmark = request.getfixturevalue("benchmark") if "benchmark" in request.fixturenames else None
    yield
    if benchmark is not None and benchmark.stats is not None:
        passes = request.config.stash.setdefault(PASSES, {})
        passes.setdefault(benchmark.params["job"], []).append(benchmark.stats)


def fastest(passes):
    return min(each["min"] for each in passes)


def ratios(config):
    """Targets are judged on the median. The fastest rounds show what neighbours on a shared host cost."""
    passes = config.stash.get(PASSES, {})
    for slow, fast, least, most in RATIOS:
        if slow in passes and fast in passes:
            each = [a["median"] / b["median"] for a, b in zip(passes[slow], passes[fast], strict=False)]
            median, best = statistics.median(each), fastest(passes[slow]) / fastest(passes[fast])
            met = least <= median <= most
            target = f"at least {least}" if least else f"at most {most}" if most < math.inf else ""
            verdict = f"; target {target}: {'met' if met else 'MISSED'}" if target else ""
            spread = f"passes {min(each):.2f} to {max(each):.2f}, fastest rounds {best:.2f}"
            yield met, f"{slow} / {fast}: {median:.2f} ({spread}){verdict}"


def pytest_sessionfinish(session):
    if not session.exitstatus and not all(met for met, _ in ratios(session.config)):
        session.exitstatus = 1


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("measured: medians over the passes")
    for job, passes in config.stash.get(PASSES, {}).items():
        milliseconds = 1e3 * statistics.median(each["median"] for each in passes)
        terminalreporter.line(f"{job:<28}{milliseconds:10,.1f} ms")
    for _, line in ratios(config):
        terminalreporter.line(line)
