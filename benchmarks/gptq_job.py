"""Rounds a model's weights to NVFP4 with one tool's GPTQ, at its defaults. gptq.py runs it for each.

The arguments are the tool, the model, and a folder that holds windows.npy. It writes the rounded weights and
the time there. The model is in float32 for both, so that neither pays for bfloat16 on a CPU.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def hwbed(model: Any, source: str, windows: Any) -> Callable[[], object]:
    from hwbed import emu

    threads = torch.get_num_threads()
    emu.dequantize(emu.quantize(np.ones(1 << 21), "nvfp4"))  # numba compiles, once for an installation.
    torch.set_num_threads(threads)  # Starting numba's threads resets OpenMP's count.
    return lambda: emu.quantize_model(
        model, "nvfp4", separate_scales=False, calibration=windows, method="gptq"
    )


def llmcompressor(model: Any, source: str, windows: Any) -> Callable[[], object]:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    samples = [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in torch.tensor(windows)]
    batches = torch.utils.data.DataLoader(samples, batch_size=max(2048 // windows.shape[1], 1))  # as ours
    recipe = GPTQModifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"])
    tokenizer = AutoTokenizer.from_pretrained(source)
    return lambda: oneshot(model=model, processor=tokenizer, dataset=batches, recipe=recipe)


def main(tool: str, source: str, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    names = [name for name, _ in model.named_parameters()]
    work = {"hwbed": hwbed, "llmcompressor": llmcompressor}[tool](
        model, source, np.load(folder / "windows.npy")
    )
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    figures = {"cpu_s": time.process_time() - cpu, "wall_s": time.perf_counter() - wall}
    state = model.state_dict()
    save_file({name: state[name].cpu().contiguous() for name in names}, folder / f"{tool}.safetensors")
    (folder / f"{tool}.json").write_text(json.dumps(figures | {"version": version(tool)}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
