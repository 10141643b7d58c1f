"""Remakes what the project ships from its own runs: profiles, error bands and results/reference/.

With no names it does all of it, in the order that they depend on each other. Those in `NEED_DATA` are
passed over without HWBED_DATA. So are the `-full` scenarios, which are for a GPU. Of a run, only the files
that the manual shows or links are kept.

`views` remakes only the methods' hardware views, from their stored experiments: at the experiment's size,
and at that of the `-full` scenario. `views/NAME` does one.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import hwbed
from hwbed import catalog
from hwbed.serving.accuracy.summary import STORED
from hwbed.sim.calibration.published import MEASURED_GPUS

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = ROOT / "results/reference"
# The settings that put a scenario on real data. A Path starts at HWBED_DATA.
REAL_DATA: dict[str, dict[str, object]] = {
    "detailmaster": {
        "benchmark": Path("detailmaster/mini_200.json"),
        "expected": {
            **{"records": 200, "presence": 734, "location": 415, "relation": 968},
            **{"background": 200, "light": 200, "style": 200, "object": 1161, "animal": 654, "person": 640},
            **{"object_last": 1079, "animal_last": 459, "person_last": 573},
            **{"mean_tokens": 310.56, "min_tokens": 154, "max_tokens": 676, "kept_percent": 24.1},
        },
    },
    "detailmaster-full": {"benchmark": Path("detailmaster/mini_200.json")},
    "etf-lora": {
        "data": Path("gsm8k/train_first1500.jsonl"),
        "held_out_data": Path("gsm8k/test.jsonl"),
        "prompt_tokens": 16,
        "answer_tokens": 24,
    },
    "fatigue-index": {"questions": Path("xquad-en/xquad.en.json"), "text": Path("wikitext2/test.raw.txt")},
    "ifci": {
        "parts": ["data", "graph", "exhaustive", "trials"],
        "data": Path("sachs/sachs_conditions.tsv"),
        "known_graph": Path("sachs/consensus_graph.txt"),
        "environment": ["cd3_cd28", "icam2", "aktinhib", "g0076", "psitect", "u0126", "ly", "pma", "b2camp"],
        "targets": {
            "cd3_cd28": [],
            "cd3_cd28+icam2": [],
            "cd3_cd28+aktinhib": "akt",
            "cd3_cd28+g0076": "pkc",
            "cd3_cd28+psitect": "pip2",
            "cd3_cd28+u0126": "mek",
            "cd3_cd28+ly": "pip3",
            "b2camp": "pka",
        },
        "leave_out": "pma",  # It targets pkc too, by another mechanism.
    },
    "mixfp4": {
        "text": Path("wikitext2/test.raw.txt"),
        "calibration.text": Path("wikitext2/valid.unk.txt"),
        "calibration.windows": 16,
        "formats": ["mixfp4", "nvfp4", "4over6"],
        "schemes": ["w4a4"],
        "recipes": [{"format": name, "method": "gptq"} for name in ("mixfp4", "nvfp4")],
    },
    "trm": {"mismatch.prompts": Path("gsm8k/test.jsonl")},
}
# Where the quick scenario cannot decide its headline: the size that a pilot on other seeds asked for.
LARGER: dict[str, dict[str, object]] = {
    "mmfld": {"repeats": 8},
    # For these, a run on seed 0 missed its control, and then served as the pilot.
    "eco-moe": {"seed": 1, "fixed_bodies.sets": 9},
    "etf-lora": {"seed": 1},
    "tft-dsg": {"seed": 1, "repeats": 24},
}
# What a `-full` scenario's stored view changes: one point of a sweep, and a model that is not gated.
FULL_VIEWS: dict[str, dict[str, object]] = {
    "aes-full": {"task": {"name": "Humanoid-v5", "steps": 1_000_000}, "learner": "sac"},
    "etf-lora-full": {"model": "llama-3.1-8b"},
    "fatigue-index-full": {"model": "llama-3.1-8b"},
    "pearl-full": {"model": "llama-3.1-8b", "epsilon": 8},
    "trm-full": {"model": "qwen3-0.6b"},
}
VIEW_FILES = {"hardware_view.png", "hardware_view.csv", "payoff.csv", "job_costs.csv", "crossover.csv"}
NEED_DATA = ("profiles", "factors", "steps", "accuracy", "moe-steps", "moe-top-k", *REAL_DATA)


def overrides(name: str) -> dict[str, object]:
    return LARGER.get(name, {}) | {
        key: os.environ["HWBED_DATA"] / value if isinstance(value, Path) else value
        for key, value in REAL_DATA.get(name, {}).items()
    }


def remake_profiles() -> bool:
    for gpu in MEASURED_GPUS:
        results = hwbed.run({"study": "calibration", "gpu": gpu})
        print(results.conclusion, *results.failures, sep="\n")
        if not results.ok:
            return False
        (ROOT / "hw_profiles" / f"{gpu}.yaml").write_bytes(results.files["profile.yaml"])
    return True


def remake_factors() -> bool:
    import refit

    refit.remake(Path(os.environ["HWBED_DATA"]))
    return True


def remake_steps() -> bool:
    from published_steps import refit

    refit.remake(Path(os.environ["HWBED_DATA"]))
    return True


def remake_moe_steps() -> bool:
    import moe_steps

    moe_steps.remake(Path(os.environ["HWBED_DATA"]))
    return True


def linked(name: str) -> set[str]:
    """Return the files of a scenario that the manual shows or links. No others are kept."""
    pages = (page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    return set(re.findall(rf"results/reference/{name}/([\w.-]+)\)", "\n".join(pages)))


def keep(name: str, run: Path, files: set[str]) -> None:
    for file in files:
        inside = "" if file == "claims.csv" else "tables" if file.endswith(".csv") else "figures"
        (REFERENCE / name).mkdir(exist_ok=True)
        shutil.copy(run / inside / file, REFERENCE / name)


def remake(name: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        results = hwbed.run(name, out=scratch, overrides=overrides(name), jobs=None)
        print(f"{name}: {results.conclusion}", *results.failures, sep="\n")
        if not results.ok:
            print(results.claims.query("kind == 'check' and verdict != 'holds'").to_string())
            return False
        if name == "accuracy":  # Its tables ship inside the package.
            shutil.copy(Path(scratch, "bands.yaml"), ROOT / "sim/results")
            for table in STORED:
                shutil.copy(Path(scratch, f"tables/{table}.csv"), ROOT / "serving/accuracy")
        shutil.rmtree(REFERENCE / name, ignore_errors=True)
        keep(name, Path(scratch), linked(name))
    return True


def remake_view(name: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        stored = {"hardware.experiment": REFERENCE / name.removesuffix("-full")}
        results = hwbed.run(name, out=scratch, overrides=overrides(name) | FULL_VIEWS.get(name, {}) | stored)
        print(f"{name}: {results.headline} {results.conclusion}", *results.failures, sep="\n")
        if not results.ok:
            return False
        keep(name, Path(scratch), linked(name) & VIEW_FILES)
    return True


def remake_views(names: list[str]) -> int:
    known = sorted(name for name in catalog.shipped_scenarios() if linked(name) & VIEW_FILES)
    chosen = known if names == ["views"] else [name.removeprefix("views/") for name in names]
    for name in chosen:
        if name not in known or (name in NEED_DATA and not os.environ.get("HWBED_DATA")):
            cause = "needs HWBED_DATA" if name in known else f"has no view. Choose from: {', '.join(known)}"
            print(f"error: {name} {cause}.", file=sys.stderr)
            return 2
    failed = [name for name in chosen if not remake_view(name)]
    return 1 if failed else 0


def main(names: list[str]) -> int:
    if names and names[0].startswith("views"):
        return remake_views(names)
    known = list(dict.fromkeys([*NEED_DATA, *catalog.shipped_scenarios()]))
    possible = [name for name in known if os.environ.get("HWBED_DATA") or name not in NEED_DATA]
    for name in names:
        if name not in possible:
            cause = (
                "needs HWBED_DATA" if name in known else f"is not shipped. Choose from: {', '.join(known)}"
            )
            print(f"error: {name} {cause}.", file=sys.stderr)
            return 2
    if len(names) == 1:
        remakers = {
            "profiles": remake_profiles,
            "factors": remake_factors,
            "steps": remake_steps,
            "moe-steps": remake_moe_steps,
        }
        return 0 if (remakers[names[0]]() if names[0] in remakers else remake(names[0])) else 1
    # A process each, so that every one loads what those before it wrote.
    chosen = names or [
        name for name in possible if (name in NEED_DATA or linked(name)) and not name.endswith("-full")
    ]
    return max(subprocess.call([sys.executable, __file__, name]) for name in chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
