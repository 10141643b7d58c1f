"""What checkpoints.py asks of vLLM and of llm-compressor. It runs in their environment, without hwbed.

The arguments are the tool and a folder, which holds the questions and gets the answers.
"""

import ast
import json
import re
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
SCHEMES = {
    "schemes.compressed_tensors_w4a4_nvfp4:CompressedTensorsW4A4Fp4": "nvfp4",
    "schemes.compressed_tensors_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4": "mxfp4",
    "schemes.compressed_tensors_w8a8_fp8:CompressedTensorsW8A8Fp8": "fp8",
    "schemes.compressed_tensors_w8a16_fp8:CompressedTensorsW8A16Fp8": "fp8 weights",
    "compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4:CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4",
    "compressed_tensors_moe.compressed_tensors_moe_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8:CompressedTensorsW8A8Fp8MoEMethod": "fp8",
    "compressed_tensors_moe.compressed_tensors_moe:UnquantizedFusedMoEMethod": "kept",
    ".mxfp4:PackedMxfp4MoEMethod": "mxfp4 weights",
}
"""The classes that vLLM picks among. Their constructors look for a GPU's kernels, so they are replaced."""


def fused_lists(root: Path) -> list[list[str]]:
    """Return every literal entry of a `packed_modules_mapping` in vLLM's source that has several members."""
    found = set()
    for file in root.rglob("*.py"):
        if "packed_modules_mapping" not in (text := file.read_text(encoding="utf-8")):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if "packed_modules_mapping" in ast.unparse(target):
                    lists = (each.elts for each in ast.walk(node.value) if isinstance(each, ast.List))
                    found |= {tuple(e.value for e in each if isinstance(e, ast.Constant)) for each in lists}
    return sorted(list(group) for group in found if len(set(group)) > 1)


def choices(stated: dict[str, Any], layers: list[str]) -> dict[str, str]:
    """Return the scheme that vLLM picks for each layer, on a Blackwell GPU."""
    config = import_module(f"{PACKAGE}.compressed_tensors").CompressedTensorsConfig.from_config(stated)
    moe = import_module(f"{PACKAGE}.compressed_tensors_moe.compressed_tensors_moe").CompressedTensorsMoEMethod
    fused = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    config.packed_modules_mapping, picked = fused, {}
    for layer in layers:
        if expert := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)", layer):
            names = ("w1", "w3", "w2") if expert[2][0] == "w" else ("gate_proj", "up_proj", "down_proj")
            named = {
                f"ckpt_{role}_proj_name": name
                for role, name in zip(("gate", "up", "down"), names, strict=True)
            }
            scheme = moe.get_moe_method(
                config, type("RoutedExperts", (SimpleNamespace,), {})(moe_config=None, **named), expert[1]
            )
        else:
            parent, _, last = layer.rpartition(".")
            whole = next((name for name, members in fused.items() if last in members), last)
            scheme = config.get_scheme(type("ColumnParallelLinear", (), {})(), f"{parent}.{whole}")
        picked[layer] = "kept" if scheme is None else scheme.picked
    return picked


def vllm(folder: Path) -> None:
    import vllm
    from vllm.platforms.interface import DeviceCapability

    def noting(name: str) -> Any:
        return lambda self, *_, use_a16=False, **__: setattr(
            self, "picked", f"{name} weights" if use_a16 else name
        )

    answers = {}
    with ExitStack() as stack:
        for path, name in SCHEMES.items():
            module, kind = path.split(":")
            stack.enter_context(
                patch.object(getattr(import_module(f".{module}", PACKAGE), kind), "__init__", noting(name))
            )
        stack.enter_context(
            patch(
                f"{PACKAGE}.compressed_tensors.current_platform.get_device_capability",
                lambda: DeviceCapability(10, 0),
            )
        )
        for name, (stated, layers) in json.loads((folder / "questions.json").read_text()).items():
            try:
                answers[name] = choices(stated, layers)
            except (ValueError, NotImplementedError) as error:
                answers[name] = " ".join(str(error).split())
    fused = fused_lists(Path(vllm.__file__).parent)
    (folder / "answers.json").write_text(json.dumps({"schemes": answers, "fused": fused}))


def llmcompressor(folder: Path) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    windows = torch.tensor(np.load(folder / "windows.npy"))
    samples = [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in windows]
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(folder / dtype, dtype=dtype)
        oneshot(
            model=model,
            processor=AutoTokenizer.from_pretrained(folder / dtype),
            dataset=torch.utils.data.DataLoader(samples),
            recipe=QuantizationModifier(targets="Linear", scheme="NVFP4", ignore=["lm_head"]),
        )
        model.save_pretrained(folder / f"theirs-{dtype}", save_compressed=True)


if __name__ == "__main__":
    {"vllm": vllm, "llmcompressor": llmcompressor}[sys.argv[1]](Path(sys.argv[2]))
