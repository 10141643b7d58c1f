"""Measures the memory that `hwbed quantize` takes to calibrate, for a model with experts at two depths.

The weights are random. Memory is the process's own, sampled every 20 ms: pages of mapped files are left out,
since the system drops those when it needs room. The exit status is 1 if it grows with the model.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

DEPTHS = (2, 14)
MOST_GROWTH = 0.2
"""Bytes of memory for each further byte of weights. Holding the model would give 1."""
TEXT = Path(__file__).resolve().parents[1] / "docs/simulator.md"
TOKENIZER = "distilbert/distilgpt2"


def save_model(folder: Path, depth: int) -> int:
    config = transformers.MixtralConfig(
        vocab_size=50257,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=8,
    )
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def peak_bytes(*arguments: object) -> int:
    process = psutil.Popen(
        [sys.executable, "-P", "-m", "hwbed", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    peak = 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def main(options: list[str]) -> int:
    sizes, peaks = [], []
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as scratch:
            sizes.append(save_model(model := Path(scratch, "model"), depth))
            sampling = "--calibration", TEXT, "--samples", 2, "--sample-tokens", 128, "--device", "cpu"
            out = "--format", "nvfp4", "--out", Path(scratch, "out")
            peaks.append(peak_bytes("quantize", model, *out, *sampling, *(options or ["--method", "gptq"])))
        print(
            f"{depth} blocks: {sizes[-1] / 1e6:,.0f} MB of weights, and a peak of {peaks[-1] / 1e6:,.0f} MB"
        )
    growth = (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])
    print(f"Measured: {growth:.2f} bytes of memory for each further byte of weights (target {MOST_GROWTH}).")
    return int(growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
