"""A small file of each stored format, as release 0.1.0 wrote it, and what that release read from it.

Never remake these. For a new format or version, add a writer and a reader, and at its release run
`PYTHONPATH=tests python tests/released/stored_files.py NAME`. A reader uses public names alone.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import detailmaster_parts
import numpy as np
import pandas as pd
import tiny_models
import torch
from checkout import ROOT

import hwbed
from hwbed import emu
from hwbed.methods import (
    ace,
    admission,
    aes,
    antic,
    detailmaster,
    eco_moe,
    fatigue,
    kernels,
    tft_dsg,
    triforces,
)

STORED = ROOT / "tests/released/stored"
SCENARIO = """format_version: 1
study: serving
seed: 3
gpu: l40s
model: qwen3-0.6b
engine: {max_num_seqs: 8}
scheduler: eb
workload: {requests: 40, input_tokens: {uniform: [20, 90]}, output_tokens: 8, rate: 5}
"""


def write_results():
    Path("mine.yaml").write_text(SCENARIO)
    hwbed.run("mine.yaml", out="out")
    shutil.rmtree("out/figures")
    Path("out/report.html").unlink()


def read_results():
    """The folder is known as a run's, and the same scenario still draws the same requests."""
    before = Path("out/summary.csv").read_bytes()
    summary = hwbed.run("mine.yaml", out="out").summary
    assert before in [path.read_bytes() for path in Path("out").rglob("summary.csv")]
    assert not list(Path("out").rglob("*.kept-*"))
    return summary[["completed", "total_input_tokens", "total_output_tokens"]].iloc[0].tolist()


def write_profile():
    gemm = pd.DataFrame([(2**m, n, n) for m in range(14) for n in (1024, 4096, 12288)], columns=list("mnk"))
    weights = gemm["n"] * gemm["k"]
    seconds = 8e-6 + np.hypot(2 * weights / 610e9, 2 * gemm["m"] * weights / 190e12)
    gemm.assign(latency_ms=1e3 * seconds).to_csv("gemm.csv", index=False)
    results = hwbed.run({"study": "calibration", "gpu": "l40s", "measurements": ["gemm.csv"]})
    Path("profile.yaml").write_bytes(results.files["profile.yaml"])
    Path("gemm.csv").unlink()


def read_profile():
    gpu = hwbed.load_gpu("profile.yaml")
    fitted = ("weight_bandwidth_efficiency", "matmul_efficiency", "matmul_launch_us")
    served = hwbed.run(
        {"study": "serving", "gpu": "profile.yaml", "model": "qwen3-8b"},
        overrides={"workload": {"requests": 2, "input_tokens": 9, "output_tokens": 3}},
    )
    figures = [gpu.memory_gb, gpu.memory_bandwidth_gb_s, gpu.tflops.bf16, served.summary["completed"][0]]
    return figures + [getattr(gpu.calibration, name) for name in fitted]


def write_plan():
    workload = {"requests": 50, "input_tokens": 30, "output_tokens": 5, "rate": 5}
    offer = {"gpu": {"base": "l40s", "memory_gb": 40}, "price_per_hour": 1}
    plan = {"study": "plan", "model": "qwen3-8b", "workload": workload, "gpus": [offer]}
    results = hwbed.run(plan | {"targets": {"p99_ttft_ms": 900}, "search": {"max_gpus": 1}})
    Path("winner.yaml").write_bytes(results.files["winner.yaml"])


def read_plan():
    return hwbed.run("winner.yaml").summary[["completed", "meets_targets"]].iloc[0].tolist()


def write_kernel():
    for name in ("function.py", "function.yaml"):
        shutil.copy(STORED.parents[2] / "examples/kernels" / name, name)


def read_kernel():
    return [kernels.validate("function.yaml").ok]


def offered(gate, count):
    rng = np.random.default_rng(count)
    return [gate.choose() == "a" and gate.offer(rng.random(), [rng.random()]) for _ in range(count)]


def write_gate():
    gate = admission.Gate(["a"], budget=[30], horizon=200, most_reward=1, most_consumption=1)
    offered(gate, 40)
    gate.save("gate.json")


def read_gate():
    gate = admission.Gate.load("gate.json")
    return [gate.period, *offered(gate, 30), *gate.remaining, *gate.prices]


def write_preset():
    text = " ".join(np.random.default_rng(0).choice(tiny_models.WORDS, 600))
    sizes = {"prompt_tokens": 6, "new_tokens": 12, "windows": 8}
    fatigue.calibrate(tiny_models.llama(), tiny_models.tokenizer(), text, **sizes).save("preset.json")


def read_preset():
    model = tiny_models.llama()
    with fatigue.Monitor(model, preset=fatigue.Preset.load("preset.json")) as monitor:
        model.generate(torch.tensor([[5, 9, 11, 4, 7, 8]]), min_new_tokens=12, max_new_tokens=12)
    return monitor.table()[["index", "alert"]].to_numpy(float)


def write_schedule():
    scheduler = aes.Scheduler(kappa=0.3)
    for errors in np.random.default_rng(0).normal(size=(20, 16)):
        scheduler.update(errors)
    scheduler.save("schedule.json")
    options = {"policy_kwargs": {"net_arch": [2]}, "buffer_size": 20, "learning_starts": 4, "batch_size": 4}
    aes.SAC("MlpPolicy", "Pendulum-v1", ent_coef=aes.Scheduler(kappa=0.1), **options).learn(8).save(
        "agent.zip"
    )


def read_schedule():
    scheduler, agent = aes.Scheduler.load("schedule.json"), aes.SAC.load("agent.zip")
    temperatures = [scheduler.update(np.arange(8.0) * scale) for scale in (0.1, 1, 5)]
    action = agent.predict(np.ones(3), deterministic=True)[0]
    return [*temperatures, scheduler.updates, agent.temperature, agent.scheduler.updates, *action]


def write_sampler():
    ace.train(ace.Hypergrid(2, 4), evaluations=64, seed=0, hidden=(8,)).sampler.save("sampler.safetensors")


def read_sampler():
    grid = ace.Hypergrid(2, 4)
    return [ace.Exact(grid).total_variation(ace.Sampler.load("sampler.safetensors", grid))]


def write_champion():
    small = {"task": eco_moe.Task(steps=3), "training": eco_moe.Training(width=8, updates=1, batch=4)}
    eco_moe.pretrain(eco_moe.walker, np.zeros(8), rounds=1, episodes=2, **small).save("best.safetensors")


def read_champion():
    return eco_moe.Champion.load("best.safetensors").walk(seeds=[0]).episodes.select_dtypes("number").iloc[0]


def alloys(count):
    from ase.build import bulk
    from ase.calculators.emt import EMT

    frames = [bulk("Cu", cubic=True) for _ in range(count)]
    for seed, atoms in enumerate(frames):
        atoms.symbols[: seed % 3] = "Au"
        atoms.rattle(0.05, seed=seed)
        atoms.calc = EMT()
        atoms.get_forces()
    return frames


def write_potential():
    model = triforces.Model("angular", triforces.Architecture(width=8, cutoff=3.0))
    triforces.fit(model, alloys(12), triforces.Training(steps=3))
    model.save("model.safetensors")


def read_potential():
    atoms = alloys(2)[1]
    atoms.calc = triforces.Calculator("model.safetensors")
    return [atoms.get_potential_energy(), *atoms.get_forces().ravel()]


def room():
    rng = np.random.default_rng(0)
    corners = np.repeat([[0, 0, 0.3], [2, 0, 0.3], [0, 3, 0.3]], 300, axis=0)
    floor = rng.random((900, 3)) * [3, 4, 0]
    return tft_dsg.Scan(np.vstack([corners + 0.5 * rng.random((900, 3)), floor]), rng.random((1800, 3)))


def write_grounder():
    tiny_models.bert("encoder")
    tft_dsg.write_scenes("rooms", train=2, test=1, points=2000, sentences=3)
    scans = {folder.name: tft_dsg.read_scan(folder) for folder in Path("rooms/scans").iterdir()}
    model = tft_dsg.Grounder("encoder", width=8, heads=2, layers=2, points=8)
    model.pretrain(scans, steps=2)
    model.fit(scans, tft_dsg.read_references("rooms/ScanRefer_train.json"), steps=2, batch_size=4)
    model.text_encoder.source = "encoder"  # not a path of the machine that wrote it
    model.save("grounder.safetensors")
    shutil.rmtree("rooms")


def read_grounder():
    found = tft_dsg.Grounder.load("grounder.safetensors", text_encoder="encoder").ground(room(), "the chair")
    return [*np.ravel(found.box), found.probability]


def painter(prompt, generator):
    from PIL import Image

    return type("Output", (), {"images": [Image.new("RGB", (32, 32), "blue")]})


def scored(judge):
    records = [detailmaster_parts.record()]
    made = detailmaster.generate(records, painter, "pictures", name="painter", seed=4)
    rules = detailmaster.Rules(location="judge")  # The release's default, whose replies the cache holds.
    result = detailmaster.evaluate(
        records, "pictures", detector=judge, judge=judge, rules=rules, cache="replies.sqlite"
    )
    return made, result


def write_replies():
    scored(detailmaster_parts.Scripted({"dog": (2, 18, 14, 30)}, {"brown": "No", "box": "[2, 18, 14, 30]"}))


def read_replies():
    """A judge of the same name, which would answer otherwise, is never asked."""
    made, result = scored(judge := detailmaster_parts.Scripted())
    assert made["status"].tolist() == ["kept"] and not judge.asked
    return result.items["passed"].astype("Float64").fillna(-1).tolist()


def write_checkpoint():
    tiny_models.llama(hidden_size=32, intermediate_size=32, num_hidden_layers=1).save_pretrained("model")
    for name in ("mixfp4", "nvfp4", "mxfp4"):
        emu.quantize_checkpoint("model", name, name)
    shutil.rmtree("model")


def read_checkpoint():
    weights = (each for name in ("mixfp4", "nvfp4", "mxfp4") for each in sorted(emu.Checkpoint(name).items()))
    return [np.ravel(values).astype(float) @ np.cos(np.arange(values.size)) for _, values in weights]


def write_flow():
    frames = [np.sin(np.add.outer(np.arange(16), np.arange(16)) / 3 + step / 9) for step in range(3)]
    np.save("flow.npy", frames)
    antic.compress(antic.Series("flow.npy"), "flow.antic", antic.Codec(width=8), antic.Uniform(every=1))
    Path("flow.npy").unlink()


def read_flow():
    return antic.Reader("flow.antic").at(1.5)[::4, ::4]


NAMES = [name.removeprefix("read_") for name in globals() if name.startswith("read_")]


def opened(name, scratch):
    """Return the figures that this hwbed reads from a copy of the stored files."""
    with contextlib.chdir(shutil.copytree(STORED / name, scratch)):
        return np.ravel(np.asarray(globals()[f"read_{name}"](), float)).tolist()


if __name__ == "__main__":
    import tempfile

    for name in sys.argv[1:]:
        (STORED / name).mkdir()
        with tempfile.TemporaryDirectory(prefix="hwbed-") as scratch:
            with contextlib.chdir(scratch):
                globals()[f"write_{name}"]()
            shutil.copytree(scratch, STORED / name, dirs_exist_ok=True)
            (STORED / name / "expected.json").write_text(json.dumps(opened(name, Path(scratch, "copy"))))
