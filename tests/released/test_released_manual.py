"""A program that follows a released manual keeps working.

`examples.md` and `interface.json` hold what that manual showed. The examples run with smaller sizes and tiny
models, so that they are quick. With HWBED_FULL_EXAMPLES set, the sizes and the Hub's models are as printed.
"""

import contextlib
import importlib
import json
import os
import re
import shlex
import shutil
import sys
import types
import warnings
from pathlib import Path

import detailmaster_parts
import numpy as np
import pytest
import stored_files
import tiny_models
import torch
import typer

from hwbed import catalog, emu
from hwbed.cli.app import app
from hwbed.core import scenario
from hwbed.core.io.documents import parse_yaml, read_yaml
from hwbed.core.settings import Sources, settings_in
from hwbed.methods import detailmaster
from hwbed.methods.shared.language.records import python_reference

HERE = Path(__file__).parent
INTERFACE = json.loads((HERE / "interface.json").read_text())
PAGES = dict(
    re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (HERE / "examples.md").read_text(), re.DOTALL | re.MULTILINE)
)
NEED_HARDWARE = {"docs/kernels.md": "a GPU", "docs/sweeps.md": "Slurm"}
TINY_LM = {'"distilbert/distilgpt2"': '"tiny-lm"'}
SMALLER = {
    "ace": {"16_000": "320"},
    "aes": {
        "learn(500)": "learn(104)",
        "learn(500,": "learn(4,",
        "learn(4096)": "learn(2)",
        "maximum=0.1)": "maximum=0.1), n_steps=64",
    },
    "antic": {
        "Flow(64": "Flow(16",
        "rank=8": "rank=8, first_steps=20, steps=9",
        "width=48": "width=8, first_steps=20, steps=9",
        "0.042": "0.012",
        "11": "3",
    },
    "detailmaster": {
        "OwlDetector(": 'OwlDetector("owl"',
        "VisionJudge(": 'VisionJudge("vlm"',
        "window=77": 'window=77, tokenizer="owl"',
        ": 30": ": 1",
        "=128": "=4",
    },
    "eco-moe": {
        "rounds=20": "generations=2, population=4, rounds=1, trials=1",
        "search=search": "search=search, task=eco_moe.Task(steps=3)",
        "[2, 0, 0])  #": "[2, 0, 0], rounds=1, task=eco_moe.Task(steps=3))  #",
    },
    "etf-lora": TINY_LM,
    "fatigue-index": TINY_LM,
    "ksos-conformal": {"random_state=0": "5, random_state=0", "[:240]": "[:60]"},
    "mmfld": {"5000": "50"},
    "pearl": {'"HuggingFaceTB/SmolLM2-135M-Instruct"': '"tiny-lm"'},
    "pvi": {"batch_size=256": "batch_size=256, steps=30"},
    "tft-dsg": {
        '"rooms")': '"rooms", train=2, test=1, points=2000)',
        "scene0400": "scene0002",
        '"sentence-transformers/all-MiniLM-L6-v2"': '"bert"',
        "model.fit(scans, train)": "model.pretrain(scans, steps=2); model.fit(scans, train, steps=2)",
    },
    "triforces": {
        "steps=500": "steps=3",
        '"train.extxyz")  #': '"train.extxyz", triforces.Pretraining(steps=2))  #',
    },
    "trm": TINY_LM,
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def users_things(name):
    """Write the files that a page takes the user to have, and return the variables."""
    if name in ("etf-lora", "fatigue-index", "pearl", "trm"):
        for part in (tiny_models.gpt2(), tiny_models.tokenizer()):
            part.save_pretrained("tiny-lm")
        Path("prose.txt").write_text(python_reference()[:20_000])
    if name == "trm":
        logits, responses = torch.randn(2, 3, 5, requires_grad=True), torch.ones(2, 3, dtype=torch.long)
        rollout = {
            "rollout_logits": logits.detach(),
            "rollout_log_probs": logits.detach().log_softmax(2)[..., 1],
        }
        batch = {"logits": logits, "responses": responses, "response_mask": responses > 0}
        return batch | rollout | {"advantages": torch.ones(2)}
    if name == "emulator":
        weight = np.random.default_rng(0).standard_normal((4, 32), np.float32)
        made = emu.quantize(weight, "nvfp4-torchao")
        parts = {part: getattr(made, part) for part in ("payload", "scales", "tensor_scale")}
        return parts | {"weight": weight, "model": tiny_models.llama()}
    if name == "checkpoints":
        shutil.copytree(stored_files.STORED / "checkpoint/nvfp4", "smol-nvfp4")
    if name == "validation":
        shutil.copy(stored_files.STORED / "kernel/function.py", ".")
        shutil.copy(stored_files.STORED / "kernel/function.yaml", "mine.yaml")
    if name == "tft-dsg":
        tiny_models.bert("bert")
    if name == "triforces":
        import ase.io

        for file in ("train.extxyz", "test.extxyz"):
            ase.io.write(file, stored_files.alloys(24))
    if name == "detailmaster":
        detailmaster.write_records([detailmaster_parts.record(mini_bench_target="animal")], "mini.json")
        detailmaster_parts.stable_diffusion(Path("my-pipeline"))
        detailmaster_parts.owlvit(Path("owl"))
        detailmaster_parts.smolvlm(Path("vlm"))
        Path("photos").mkdir()
        stored_files.painter("", None).images[0].save("photos/yard.png")
    return {}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in NEED_HARDWARE]
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    name, module = Path(page).stem, types.ModuleType("mine")
    monkeypatch.setitem(sys.modules, "mine", module)  # A page may import its own first example by this name.
    code = "\n".join(blocks(page, "python"))
    for printed, smaller in {} if "HWBED_FULL_EXAMPLES" in os.environ else SMALLER.get(name, {}).items():
        assert printed in code
        code = code.replace(printed, smaller)
    # So few steps make poor fits, of which the libraries warn.
    with contextlib.chdir(tmp_path), warnings.catch_warnings(action="ignore"):
        vars(module).update(users_things(name))
        exec(compile(code, page, "exec"), vars(module))


@pytest.mark.parametrize("module", INTERFACE["names"])
def test_the_public_names_import(module):
    for name in INTERFACE["names"][module].split():
        path, _, last = f"{module}.{name}".rpartition(".")
        assert hasattr(importlib.import_module(path), last), name


@pytest.mark.parametrize("study", INTERFACE["settings"])
def test_every_setting_is_still_known(study):
    for key in INTERFACE["settings"][study].split():
        model = catalog.load_study(study).settings
        for step in key.split("."):
            assert step in model.model_fields, key
            model = settings_in(model.model_fields[step].annotation)


def points(document):
    common = scenario.read_common(document)
    return scenario.expand(document, common, catalog.load_study(common.study).settings, Sources())


@pytest.mark.parametrize("name", INTERFACE["scenarios"])
def test_a_copy_of_a_shipped_scenario_is_still_valid(name):
    assert name in catalog.shipped_scenarios()
    assert points(read_yaml(stored_files.STORED / f"scenarios/{name}.yaml"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")])
def test_a_pages_scenarios_are_still_valid(page, tmp_path):
    (tmp_path / "requests.csv").write_text("configuration,reward,cpu,memory\na,1,1,1\n")
    (tmp_path / "AzureLLMInferenceTrace_conv.csv").write_text("ContextTokens,GeneratedTokens\n1,1\n")
    with contextlib.chdir(tmp_path):
        assert all(points(parse_yaml(text, page)) for text in blocks(page, "yaml"))


def test_the_commands_still_parse():
    commands = typer.main.get_command(app).commands
    for line in INTERFACE["commands"]:
        _, name, *arguments = shlex.split(line)
        assert commands[name].make_context(name, arguments).params is not None, line
