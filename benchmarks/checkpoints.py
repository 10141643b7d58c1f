"""Checks what `hwbed quantize` writes against vLLM's own choice of scheme, and llm-compressor's tensors.

Both run on a CPU, in an environment of their own that the first run installs under build/. vLLM's kernels
are replaced, so no model is served. It needs HWBED_DATA.

It fails if vLLM takes a layer for anything but what we meant, if it refuses other checkpoints than we said,
if it joins layers that we do not, or if our round-to-nearest W4A4 differs from llm-compressor's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from safetensors.torch import load_file

from hwbed import emu
from hwbed.core.io.files import read_text
from hwbed.emu.models.fused import fused_groups
from hwbed.methods.shared.language.model import LanguageModel
from hwbed.sim.calibration.published import data_folder

HERE = Path(__file__).resolve().parent
VLLM_NEEDS = (
    "msgspec cachetools cloudpickle pyzmq blake3 cbor2 pybase64 ijson einops openai openai-harmony "
    "prometheus_client py-cpuinfo fastapi uvloop gguf mistral_common sentencepiece aiohttp llguidance "
    "partial-json-parser jsonschema"
)
DENSE, SEPARATE, STACKED = "llama", "mixtral", "granitemoe"
W4A4, BUDGET = {"activations": True}, {"bits": 7.5}
CASES = [
    *((DENSE, name, {}) for name in ("mixfp4", "nvint4", "if4", "nvfp4", "4over6", "mxfp4")),
    *((DENSE, name, W4A4) for name in ("mixfp4", "nvfp4", "4over6", "mxfp4")),
    (DENSE, emu.get_format("nvfp4", hadamard_seed=1), {}),
    (DENSE, emu.get_format("nvfp4", block_size=32), {}),
    (DENSE, emu.get_format("mxfp4", hadamard_seed=1), W4A4),
    (DENSE, "nvfp4", {"keep": "v_proj"}),
    (DENSE, "nvfp4", {"separate_scales": True}),
    (DENSE, "nvfp4", BUDGET),
    (DENSE, "nvfp4", BUDGET | W4A4 | {"method": "gptq"}),
    (DENSE, "nvfp4", {"bits": 12} | W4A4),
    (DENSE, "mixfp4", BUDGET),
    *(
        (family, name, options)
        for family in (SEPARATE, STACKED)
        for name, options in (
            ("mixfp4", {}),
            ("nvfp4", {}),
            ("nvfp4", W4A4),
            ("nvfp4", {"keep": "0.block_sparse_moe.experts.1"}),
            ("nvfp4", BUDGET),
            ("nvfp4", BUDGET | W4A4),
            ("mxfp4", W4A4),
            ("mxfp4", {"keep": "self_attn"}),
        )
    ),
]
NOT_JOINED = ("experts.w2", "_input_mix_padding")
"""In vLLM's lists: an expert's down projection, which has a scale of its own, and rows of zeros."""
PARTS = ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")


def installed() -> Path:
    """Return an interpreter that has vLLM and llm-compressor."""
    environment = HERE.parent / "build/checkpoint-readers"
    python = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    install = [str(python), "-m", "pip", "install", "--quiet"]
    same_torch = f"torch=={version('torch').partition('+')[0]}"
    subprocess.run([*install, "llmcompressor==0.15.0", same_torch, *VLLM_NEEDS.split()], check=True)
    subprocess.run([*install, "--no-deps", "vllm==0.36.0", "xgrammar", "apache-tvm-ffi"], check=True)
    return python


def ask(python: Path, tool: str, folder: Path) -> None:
    done = subprocess.run(
        [python, "-P", HERE / "checkpoints_job.py", tool, folder], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{tool} failed:\n{done.stderr[-3000:]}")


def against_vllm(python: Path, folder: Path, tokenizer: object, text: str) -> bool:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "num_local_experts": 2, "vocab_size": len(tokenizer)}
    for family in (DENSE, SEPARATE, STACKED):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **sizes)
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
    questions, meant, refusals = {}, {}, {}
    for number, (family, format, options) in enumerate(CASES):
        name, out = f"{family} {format} {options or ''}", folder / str(number)
        sampling = {"calibration": [text], "samples": 2, "sample_tokens": 32}
        report = emu.quantize_checkpoint(folder / family, format, out, **sampling, **options)
        meant[name] = {
            layer: scheme(written, "activations" in options)
            for layer, written in zip(report["layer"].map(as_vllm_asks), report["format"], strict=True)
            if ".self_attn." in layer or ".mlp." in layer or ".experts." in layer
        }
        refusals[name] = "vLLM" in report.attrs["refused_by"]
        questions[name] = (
            json.loads((out / "config.json").read_text())["quantization_config"],
            list(meant[name]),
        )
    (folder / "questions.json").write_text(json.dumps(questions))
    ask(python, "vllm", folder)
    answers, wrong = json.loads((folder / "answers.json").read_text()), 0
    for name, answer in answers["schemes"].items():
        is_right = isinstance(answer, str) if refusals[name] else answer == meant[name]
        said = (
            f"refused ({answer[:70]})" if isinstance(answer, str) else ", ".join(sorted(set(answer.values())))
        )
        print(f"{'' if is_right else 'WRONG '}{name.strip()}: {said}")
        wrong += not is_right
    refused = sum(refusals.values())
    print(
        f"{len(CASES)} checkpoints: {len(CASES) - refused} to be run, {refused} to be refused, {wrong} wrong."
    )
    fused = [[name for name in group if name not in NOT_JOINED] for group in answers["fused"]]
    apart = [group for group in fused if len(fused_groups(group)) > 1]
    print(
        f"vLLM declares {len(answers['fused'])} fused groups. Those that we leave apart: {apart or 'none'}.\n"
    )
    return not wrong and not apart


def as_vllm_asks(layer: str) -> str:
    """vLLM asks about the first expert of a stack, under these names."""
    return layer.replace("input_linear", "experts.0.gate_proj").replace(
        "output_linear", "experts.0.down_proj"
    )


def scheme(format: object, activations: bool) -> str:
    if not isinstance(format, str):
        return "kept"
    return format.replace("4over6", "nvfp4") + ("" if activations else " weights")


def against_llm_compressor(python: Path, folder: Path, source: LanguageModel, text: str, layers: int) -> bool:
    tokenizer, sampling = source.tokenizer(), {"samples": 4, "sample_tokens": 128}
    np.save(folder / "windows.npy", emu.calibration_windows(tokenizer, text, *sampling.values()))
    for dtype in ("float32", "bfloat16"):
        model = source.load("cpu", dtype)
        model.model.layers, model.config.num_hidden_layers = model.model.layers[:layers], layers
        model.save_pretrained(folder / dtype)
        tokenizer.save_pretrained(folder / dtype)
    ask(python, "llmcompressor", folder)
    rows = {}
    for dtype, same in (
        ("float32", "nvfp4-compressed-tensors"),
        ("bfloat16", "nvfp4-compressed-tensors-bf16"),
    ):
        theirs = load_file(folder / f"theirs-{dtype}/model.safetensors")
        for format in (same, "nvfp4"):
            out = folder / f"{dtype}-{format}"
            emu.quantize_checkpoint(
                folder / dtype, format, out, activations=True, calibration=[text], **sampling
            )
            rows[dtype, format] = differences(load_file(out / "model.safetensors"), theirs)
    table = pd.DataFrame(rows).T
    print("Against llm-compressor: the share of bytes that differ, and a divisor's largest relative change")
    print(table.to_string(float_format="{:.2g}".format))
    same = table.drop(index="nvfp4", level=1)
    return not same[list(PARTS[:3])].any(axis=None) and bool((same[PARTS[3]] < [1e-5, 0.05]).all())


def differences(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> dict[str, float]:
    if {k: (v.dtype, v.shape) for k, v in ours.items()} != {k: (v.dtype, v.shape) for k, v in theirs.items()}:
        sys.exit(f"The tensors' names, types or shapes differ: {sorted(ours.keys() ^ theirs.keys())[:5]}")
    found = {}
    for part in PARTS:
        a, b = (
            torch.cat([each[k].flatten() for k in sorted(each) if k.endswith(part)])
            for each in (ours, theirs)
        )
        differing = (
            (a / b - 1).abs().max()
            if "global" in part
            else (a.view(torch.uint8) != b.view(torch.uint8)).double().mean()
        )
        found[part] = differing.item()
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=6, help="of the model, to compare with llm-compressor")
    parser.add_argument("--only", choices=("vllm", "llm-compressor"))
    parser.add_argument("--python", type=Path, help="an interpreter that has both already")
    given = parser.parse_args()
    if (data := data_folder()) is None:
        parser.error("it needs HWBED_DATA")
    transformers.logging.disable_progress_bar()
    python = given.python or installed()
    source, text = LanguageModel(given.model), read_text(data / "wikitext2/valid.unk.txt")
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        if given.only != "llm-compressor":
            passed &= against_vllm(python, Path(scratch), source.tokenizer(), text)
        if given.only != "vllm":
            passed &= against_llm_compressor(python, Path(scratch), source, text, given.layers)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
