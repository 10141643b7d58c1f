"""A run uses one revision of each Hub model, and none of the Hub's code. The Hub here is an offline cache."""

import json
import shutil
from pathlib import Path

import detailmaster_parts
import huggingface_hub.constants
import pytest
import tiny_models
import torch
import transformers
from transformers.integrations import hub_kernels

import hwbed
from hwbed import InputError
from hwbed.methods import detailmaster
from hwbed.methods.shared.language.model import LanguageModel
from hwbed.sweep.expand import expand
from hwbed.sweep.read import read

OLD, NEW = "a" * 40, "b" * 40
SCENARIO = {
    "study": "mixfp4",
    "model": "own/tiny",
    "parts": ["perplexity"],
    "formats": ["nvfp4"],
    "text": "words.txt",
    "windows": 2,
    "window_tokens": 16,
}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (("HF_HUB_CACHE", str(tmp_path / "cache")), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, str(value))
    (folder := tmp_path / "cache/models--own--tiny/refs").mkdir(parents=True)
    (folder / "main").write_text(OLD)
    return folder.parent


@pytest.fixture
def push(repository):
    """Give own/tiny two revisions with different weights, and return what moves `main` to the second."""
    for commit, spread in ((OLD, 0.1), (NEW, 1.0)):
        for part in (tiny_models.llama(initializer_range=spread), tiny_models.tokenizer()):
            part.save_pretrained(repository / "snapshots" / commit)
    Path("words.txt").write_text(" ".join(tiny_models.WORDS * 4))
    return lambda: (repository / "refs/main").write_text(NEW)


def perplexities(results):
    assert results.ok, results.failures
    return results.summary["perplexity"].tolist()


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_push_during_a_run_changes_no_cell(jobs, push):
    expected = perplexities(hwbed.run(SCENARIO))
    results = hwbed.run(SCENARIO, jobs=jobs, progress=lambda done, total: push())
    assert perplexities(results) == pytest.approx(expected, rel=1e-5)
    assert results.record["revisions"] == {"own/tiny": OLD}


def test_saved_cells_of_another_revision_are_not_reused(push):
    def stop(done, total):
        if done >= 1:
            raise KeyboardInterrupt

    old = perplexities(hwbed.run(SCENARIO))
    with pytest.raises(KeyboardInterrupt):
        hwbed.run(SCENARIO, out="out", progress=stop)
    push()
    resumed = hwbed.run(SCENARIO, out="out")
    assert perplexities(resumed) == perplexities(hwbed.run(SCENARIO)) != old
    assert json.loads(Path("out/run.json").read_text())["revisions"] == {"own/tiny": NEW}
    assert perplexities(hwbed.run(SCENARIO | {"model": f"own/tiny@{OLD}"})) == old


def test_a_served_models_revision_is_recorded_and_may_be_named(push):
    scenario = {"study": "serving", "gpu": "l40s", "model": "own/tiny"}
    scenario["workload"] = {"requests": 2, "input_tokens": 4, "output_tokens": 4}
    assert expand(read(scenario, {})).revisions == {"own/tiny": OLD}
    assert hwbed.load_model(f"own/tiny@{NEW}").name == "own/tiny"
    with pytest.raises(InputError, match="could not be fetched"):
        hwbed.load_model("own/tiny@absent")


def test_pictures_of_two_revisions_are_not_mixed(repository, monkeypatch):
    first = detailmaster_parts.stable_diffusion(repository / "snapshots" / OLD)
    shutil.copytree(first, repository / "snapshots" / NEW)
    records = [scene.faithful() for scene in detailmaster.scenes.random_scenes(2, 2, 0)]
    options = {"options": {"num_inference_steps": 1}, "device": "cpu"}
    detailmaster.generate(records[:1], "own/tiny", "pictures", **options)
    (repository / "refs/main").write_text(NEW)
    with pytest.raises(InputError, match=f"own/tiny@{OLD}"):
        detailmaster.generate(records, "own/tiny", "pictures", **options)
    made = detailmaster.generate(records, f"own/tiny@{OLD}", "pictures", **options)
    assert made["status"].tolist() == ["kept", "made"]


def test_a_loaded_model_has_no_hub_kernels_switched_on(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path)
    assert not LanguageModel(str(tmp_path)).load("cpu").use_kernels


def test_an_architecture_that_fetches_its_own_kernel_does_without(tmp_path, monkeypatch):
    config = transformers.RwkvConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    for found in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{found}", lambda: True)
    model = LanguageModel(str(tmp_path)).load("cpu")
    assert not fetched and model(torch.tensor([[1, 2]])).logits.isfinite().all()
    transformers.RwkvForCausalLM(config)
    assert fetched  # as transformers does when left alone


def test_a_quantization_that_runs_on_hub_kernels_is_refused(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "fp8"}})
    )
    with pytest.raises(InputError, match="download code"):
        LanguageModel(str(tmp_path)).load("cpu")
