"""The speed job, on both engines and on NVIDIA's DynoSim, with the targets as ratios.

Llama-3.1-8B on one H100, 512 tokens in and 256 out, Poisson arrivals at 30 a second, a budget of
2,048 tokens and 256 slots. Our times cover drawing the traffic, simulating it and computing every
metric. Each time is the median CPU time of several calls after a warm-up, in a process of its own.

A fleet gives that load to each of 64 or 1,000 replicas. The job also runs with speculation, with a pipeline,
and on eight ranks of an MoE model. With HWBED_DATA, a plan for the Azure trace is timed too.

The first run installs DynoSim (about 720 MB) under build/. Run it on an otherwise idle machine.
"""

import argparse
import csv
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nvidia_tools
import startup

HERE = Path(__file__).resolve().parent
ENGINE = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
SERVER = {"gpu": "h100-sxm", "model": "llama-3.1-8b", "stack": "vllm-0.19"}
WORKLOAD = {"input_tokens": 512, "output_tokens": 256, "rate": 30}
REQUESTS = 10_000
REPLICAS, MANY_REPLICAS, FLEET_REQUESTS = 64, 1000, 640_000
ROUTERS = ("round-robin", "least-loaded", "prefix-aware")


FEATURES = {
    "speculation": {"speculative_config": {"method": "eagle3", "num_speculative_tokens": 3}},
    "two stages": {"pipeline_parallel_size": 2},
    "four stages": {"pipeline_parallel_size": 4},
    "eight ranks": {"model": "qwen3-30b-a3b", "data_parallel_size": 8},
}


def warmed_job(
    backend: str, scheduler: str, replicas: int = 1, router: str = ROUTERS[0], **changes: object
) -> Callable[[int], float]:
    """Return a function from a number of requests to the CPU seconds that they take.

    It uses only the public API, so that it also runs on the released commit.
    """
    import numpy as np

    from hwbed import sim
    from hwbed.methods import batching

    caches, policy = router == "prefix-aware", batching.scheduler(scheduler)
    deployment = sim.deploy(**SERVER | ENGINE | changes, enable_prefix_caching=caches)
    fleet, kinds = (
        sim.Fleet(replicas, router=router),
        sim.Prefixes([[n] for n in range(1000)], tokens_per_id=256),
    )

    def cpu_seconds(count: int) -> float:
        started, rng = time.process_time(), np.random.default_rng(0)
        arrival_s = rng.exponential(1 / (replicas * WORKLOAD["rate"]), count)
        traffic = sim.Traffic(
            np.full(count, WORKLOAD["input_tokens"], np.int32),
            np.full(count, WORKLOAD["output_tokens"], np.int32),
            arrival_s=np.cumsum(arrival_s, out=arrival_s),
            prefixes=kinds[rng.integers(len(kinds), size=count)] if caches else None,
        )
        metrics = sim.simulate(deployment, traffic, policy, fleet=fleet, backend=backend).metrics()
        assert metrics["completed"] == count
        return time.process_time() - started

    cpu_seconds(300)
    return cpu_seconds


def time_engine(backend: str, scheduler: str, requests: int, calls: int, feature: str = "") -> float:
    job = warmed_job(backend, scheduler, **FEATURES.get(feature, {}))
    return statistics.median(job(requests) for _ in range(calls))


def time_fleet(router: str, replicas: int, calls: int) -> float:
    """Return the time for each 10,000 requests, when every replica has the job's load."""
    job = warmed_job("numba", "mb", replicas, router)
    return statistics.median(job(FLEET_REQUESTS) for _ in range(calls)) * REQUESTS / FLEET_REQUESTS


def time_plan(trace: str) -> tuple[float, int, int]:
    """Return the CPU seconds of a whole `hwbed run`, its configurations, and the candidates simulated."""
    workload = json.dumps({"trace": trace, "speedup": 10})
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "hwbed", "run", "capacity-plan", "--set", f"workload={workload}", "--out", "."]
        subprocess.run([sys.executable, *command], cwd=folder, check=True, capture_output=True)
        (row,) = csv.DictReader(Path(folder, "summary.csv").read_text().splitlines())
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime, int(row["configurations"]), int(row["candidates_simulated"])


def time_scaling(rounds: int) -> list[tuple[float, float]]:
    """Time a million requests (a mean of ten) and ten million in turn, so that both see the same machine."""
    job = warmed_job("numba", "mb")
    return [(statistics.mean(job(10**6) for _ in range(10)), job(10**7)) for _ in range(rounds)]


def peak_megabytes(requests: int) -> float:
    """Return the peak memory of a whole `hwbed run`, report included."""
    scenario = {
        "study": "serving",
        **SERVER,
        "engine": ENGINE,
        "workload": {"requests": requests, **WORKLOAD},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(json.dumps(scenario))
        subprocess.run(
            [sys.executable, "-m", "hwbed", "run", "job.yaml"], cwd=folder, check=True, capture_output=True
        )
    return (
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024)
        / 1e6
    )


def last_line_of(*command: object, **environment: str):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def apart(function, *arguments: object, **environment: str):
    call = json.dumps([function.__name__, *arguments])
    return last_line_of(sys.executable, __file__, "--call", call, **environment)


def dynosim_seconds() -> float:
    return last_line_of(nvidia_tools.installed_python(), HERE / "dynosim_job.py", **nvidia_tools.OFFLINE)


def over_the_release(rounds: int) -> float:
    """Return the plain job's speed over that of the released commit, timing the two in turn."""
    with tempfile.TemporaryDirectory() as folder:
        then, job = (
            str(startup.commit_as_package(startup.RELEASED, Path(folder))),
            ("numba", "mb", REQUESTS, 101),
        )
        ratios = (apart(time_engine, *job, PYTHONPATH=then) / apart(time_engine, *job) for _ in range(rounds))
        return statistics.median(ratios)


def plans_then_and_now(trace: str) -> tuple[float, tuple[float, int, int]]:
    """Return the release's CPU seconds, and what `time_plan` gives now. Each is the quicker of two runs."""
    with tempfile.TemporaryDirectory() as folder:
        then = str(startup.commit_as_package(startup.RELEASED, Path(folder)))
        runs = [(apart(time_plan, trace, PYTHONPATH=then)[0], apart(time_plan, trace)) for _ in range(2)]
    return min(released for released, _ in runs), min(now for _, now in runs)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--without-dynosim", action="store_true", help="leave out DynoSim and its target")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        name, *arguments = json.loads(options.call)
        print(json.dumps(globals()[name](*arguments)))
        return 0

    seconds = {
        f"numba, {name}": apart(time_engine, "numba", name, REQUESTS, 101) for name in ("mb", "eb", "eb+")
    }
    seconds |= {f"fleet, {router}": apart(time_fleet, router, REPLICAS, 5) for router in ROUTERS}
    seconds |= {f"1,000, {router}": apart(time_fleet, router, MANY_REPLICAS, 3) for router in ROUTERS[1:]}
    seconds |= {name: apart(time_engine, "numba", "mb", REQUESTS, 21, name) for name in FEATURES}
    seconds["SimPy, mb"] = apart(time_engine, "simpy", "mb", REQUESTS, 3)
    if not options.without_dynosim:
        seconds["DynoSim"] = dynosim_seconds()
    rounds = apart(time_scaling, 11)
    million, ten_million = map(statistics.median, zip(*rounds, strict=True))
    ratios = [large / small for small, large in rounds]
    for name, spent in seconds.items():
        print(f"{name:<22}{REQUESTS / spent:>12,.0f} requests per CPU second")
    print(f"A million requests take {million:.2f} CPU seconds, and ten million {ten_million:.2f}.")
    print(f"Their ratio runs from {min(ratios):.1f} to {max(ratios):.1f} over {len(ratios)} rounds.\n")

    targets = [
        (f"Times the speed of {name}", seconds[name] / seconds["numba, mb"], "at least", least)
        for name, least in (("DynoSim", 100), ("SimPy, mb", 30))
        if name in seconds
    ]
    if "DynoSim" in seconds:
        slowest = max(seconds[f"fleet, {router}"] for router in ROUTERS)
        targets.append(("The slowest fleet over DynoSim", seconds["DynoSim"] / slowest, "at least", 20))
        targets += [
            (f"Over DynoSim, with {name}", seconds["DynoSim"] / seconds[name], "at least", 30)
            for name in FEATURES
        ]
    targets.append(("Times the speed of the release", over_the_release(5), "at least", 0.8))
    routers = seconds["1,000, prefix-aware"] / seconds["1,000, least-loaded"]
    targets.append(("Prefix-aware over least-loaded", routers, "at most", 5))
    if data := os.environ.get("HWBED_DATA"):
        trace = Path(data, "traces/AzureLLMInferenceTrace_conv.csv").resolve()
        released, (spent, configurations, simulated) = plans_then_and_now(str(trace))
        print(f"The plan takes {spent:.1f} CPU seconds, and simulates {simulated:,} candidates in full.\n")
        targets.append(("Configurations in the plan", configurations, "at least", 14_400))
        targets.append(("Its CPU time over the release's", spent / released, "at most", 1))
    targets.append(("Peak MB for a million requests", apart(peak_megabytes, 10**6), "at most", 500))
    targets.append(("Time for ten million over a million", statistics.median(ratios), "at most", 12))
    met = [value >= bound if side == "at least" else value <= bound for _, value, side, bound in targets]
    for (what, value, side, bound), good in zip(targets, met, strict=True):
        print(f"{what:<38}{value:>9,.2f}  ({side} {bound}: {'met' if good else 'MISSED'})")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
