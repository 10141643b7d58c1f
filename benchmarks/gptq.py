"""hwbed's GPTQ against llm-compressor's, and against rounding to nearest: NVFP4 weights, on WikiText-2.

Both tools get the same windows of the validation split, and each runs in a process of its own. One scorer
then compares their weights with the base model on the raw test split. It needs HWBED_DATA. llm-compressor
needs an older transformers, so the first run installs it under build/.

It fails if GPTQ's KL is not clearly below rounding's, or is more than 5% above llm-compressor's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from checkpoints import installed
from safetensors.torch import load_file

from hwbed import emu
from hwbed.core.claims import mean_of
from hwbed.core.io.files import read_text
from hwbed.methods.mixfp4.study.perplexity import text_windows
from hwbed.methods.mixfp4.study.scoring import Base
from hwbed.methods.shared.language.model import LanguageModel
from hwbed.sim.calibration.published import data_folder

HERE = Path(__file__).resolve().parent
OURS, THEIRS, NEAREST = "hwbed", "llmcompressor", "nearest"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=32, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, default=16, help="windows to score")
    parser.add_argument("--tokens", type=int, default=256, help="in a window")
    parser.add_argument("--python", type=Path, help="an interpreter that has llm-compressor already")
    given = parser.parse_args()
    if (data := data_folder()) is None:
        parser.error("it needs HWBED_DATA")
    source, texts = LanguageModel(given.model), data / "wikitext2"
    tokenizer = source.tokenizer()
    windows = emu.calibration_windows(
        tokenizer, read_text(texts / "valid.unk.txt"), given.samples, given.tokens
    )
    tested = text_windows(tokenizer, read_text(texts / "test.raw.txt"), given.tokens)
    tested = tested[np.random.default_rng(0).permutation(len(tested))[: given.windows]]
    pythons = {THEIRS: given.python or installed(), OURS: sys.executable}

    scores, times = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch, "windows.npy"), windows)
        for tool, python in pythons.items():
            job = [python, "-P", HERE / "gptq_job.py", tool, given.model, scratch]
            subprocess.run(job, stdout=sys.stderr, check=True)
            times[tool] = json.loads(Path(scratch, f"{tool}.json").read_text())
        base, model = Base(source.load("cpu"), tested), source.load("cpu")
        scores["unquantized"] = base.score()
        emu.quantize_model(model, "nvfp4", separate_scales=False)
        scores[NEAREST] = base.score(model)
        for tool in pythons:
            model.load_state_dict(load_file(Path(scratch, f"{tool}.safetensors")), strict=False)
            for name, weight in model.named_parameters():
                if name.endswith("_proj.weight") and len(weight[:, :16].abs()[0].unique()) > 8:
                    raise SystemExit(f"{tool} did not round {name} to 4 bits.")
            scores[tool] = base.score(model)

    table = pd.DataFrame({name: rows.mean() for name, rows in scores.items()}).T
    table["perplexity"] = np.exp(table.pop("loss"))
    print(f"{given.model}: {windows.size:,} tokens of calibration, and {tested.size:,} scored (emulated)")
    print(table.join(pd.DataFrame.from_dict(times, orient="index")).round(4).to_string(na_rep=""))
    gaps = {}
    for rival in (NEAREST, THEIRS):
        theirs = scores[rival]["kl"]
        gaps[rival] = mean_of((scores[OURS]["kl"] - theirs) / theirs.mean(), "windows")
        print(f"KL against {rival}: {gaps[rival].text('+.1%')}")
    print(f"CPU time against {THEIRS}: {times[OURS]['cpu_s'] / times[THEIRS]['cpu_s']:.2f}× (measured)")
    return 0 if gaps[NEAREST].high < 0 and gaps[THEIRS].value <= 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
