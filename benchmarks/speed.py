"""The speed job, on both engines and on NVIDIA's DynoSim, with the targets as ratios.

Llama-3.1-8B on one H100, 512 tokens in and 256 out, Poisson arrivals at 30 a second, a budget of
2,048 tokens and 256 slots. Our times cover drawing the traffic, simulating it and computing every
metric. Each time is the median CPU time of several calls after a warm-up, in a process of its own.

A fleet gives that load to each of 64 replicas. With HWBED_DATA, a plan for the Azure trace is timed too.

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

HERE = Path(__file__).resolve().parent
ENGINE = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
SERVER = {"gpu": "h100-sxm", "model": "llama-3.1-8b", "stack": "vllm-0.19"}
WORKLOAD = {"input_tokens": 512, "output_tokens": 256, "rate": 30}
REQUESTS = 10_000
REPLICAS = 64
ROUTERS = ("round-robin", "least-loaded", "prefix-aware")


def warmed_job(
    backend: str, scheduler: str, replicas: int = 1, router: str = ROUTERS[0]
) -> Callable[[int], float]:
    """Return a function from a number of requests to the CPU seconds that they take."""
    from hwbed import sim
    from hwbed.core.study import Context
    from hwbed.methods import batching
    from hwbed.sim.traffic.workload import Workload

    caches, policy = router == "prefix-aware", batching.scheduler(scheduler)
    deployment = sim.deploy(**SERVER, **ENGINE, enable_prefix_caching=caches)
    fleet, workload = sim.Fleet(replicas, router=router), WORKLOAD | {"rate": replicas * WORKLOAD["rate"]}
    workload |= {"shared_prefix": {"tokens": 256, "count": 1000}} if caches else {}

    def cpu_seconds(count: int) -> float:
        started = time.process_time()
        traffic = Workload(requests=count, **workload).traffic(Context())
        metrics = sim.simulate(deployment, traffic, policy, fleet=fleet, backend=backend).metrics()
        assert metrics["completed"] == count
        return time.process_time() - started

    cpu_seconds(300)
    return cpu_seconds


def time_engine(backend: str, scheduler: str, requests: int, calls: int) -> float:
    job = warmed_job(backend, scheduler)
    return statistics.median(job(requests) for _ in range(calls))


def time_fleet(router: str, calls: int) -> float:
    """Return the time for each 10,000 requests, when every one of 64 replicas has the job's load."""
    job = warmed_job("numba", "mb", REPLICAS, router)
    return statistics.median(job(REPLICAS * REQUESTS) for _ in range(calls)) / REPLICAS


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


def apart(function, *arguments: object):
    return last_line_of(sys.executable, __file__, "--call", json.dumps([function.__name__, *arguments]))


def dynosim_seconds(environment: Path) -> float:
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
    return last_line_of(python, HERE / "dynosim_job.py", HF_HUB_OFFLINE="1", OTEL_SDK_DISABLED="true")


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
    seconds |= {f"fleet, {router}": apart(time_fleet, router, 5) for router in ROUTERS}
    seconds["SimPy, mb"] = apart(time_engine, "simpy", "mb", REQUESTS, 3)
    if not options.without_dynosim:
        seconds["DynoSim"] = dynosim_seconds(HERE.parent / "build/dynosim")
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
    if data := os.environ.get("HWBED_DATA"):
        trace = Path(data, "traces/AzureLLMInferenceTrace_conv.csv").resolve()
        spent, configurations, simulated = apart(time_plan, str(trace))
        print(f"The plan has {configurations:,} configurations, and simulates {simulated:,} in full.\n")
        targets.append(("Configurations in the plan", configurations, "at least", 500))
        targets.append(("CPU seconds for the plan", spent, "at most", 60))
    targets.append(("Peak MB for a million requests", apart(peak_megabytes, 10**6), "at most", 500))
    targets.append(("Time for ten million over a million", statistics.median(ratios), "at most", 12))
    met = [value >= bound if side == "at least" else value <= bound for _, value, side, bound in targets]
    for (what, value, side, bound), good in zip(targets, met, strict=True):
        print(f"{what:<38}{value:>9,.1f}  ({side} {bound}: {'met' if good else 'MISSED'})")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
