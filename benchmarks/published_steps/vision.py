"""timm's benchmark: a forward pass in inference mode, or a training step with SGD."""

import functools
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import pandas as pd
import torch

from hwbed import sim

TIMM = "timm==1.0.32"
FOLDER = Path(__file__).resolve().parents[2] / "build/timm"
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@functools.cache
def _timm() -> Any:
    """timm's models use nothing of torchvision, which would bring another torch with it."""
    if find_spec("timm") is None:
        if not FOLDER.exists():
            options = ["-q", "--no-deps", "--target", str(FOLDER)]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, TIMM], check=True)
        sys.path.append(str(FOLDER))
    parts = (
        "ops",
        "ops.misc",
        "transforms",
        "transforms.functional",
        "datasets",
        "models.feature_extraction",
    )
    stub = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}), ToTensor=object)
    names = ["torchvision", *(f"torchvision.{part}" for part in parts)]
    sys.modules.update(dict.fromkeys(names, stub))
    try:
        import timm
    finally:
        for name in names:
            del sys.modules[name]
    return timm


@functools.lru_cache(8)
def _model(name: str, fused_attention: bool, dtype: torch.dtype, layout: torch.memory_format) -> Any:
    timm = _timm()
    with patch("timm.layers.config._USE_FUSED_ATTN", int(fused_attention)):
        return sim.weightless(lambda: timm.create_model(name).to(dtype=dtype, memory_format=layout))


def timm_step(
    model: str,
    task: str,
    precision: str,
    batch: int,
    image_size: int,
    memory_format: str,
    parameters_m: float,
) -> pd.DataFrame:
    """The training rows are from torch 1.12, which had no fused attention and no foreach optimisers."""
    half, mixed, trains = DTYPES[precision[-4:]], precision.startswith("amp"), task == "train"
    layout = torch.channels_last if memory_format == "nhwc" else torch.contiguous_format
    dtype = torch.float32 if mixed else half
    network = _model(model, not trains, dtype, layout).train(trains)
    if abs(sum(each.numel() for each in network.parameters()) / 1e6 / parameters_m - 1) > 0.01:
        raise ValueError("today's model of that name has other parameters")
    images = torch.empty(batch, 3, int(image_size), int(image_size), dtype=dtype, device="meta")
    images = images.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(network.parameters(), 1e-4, momentum=0.9, nesterov=True, foreach=False)

    def step() -> None:
        with torch.inference_mode(not trains), torch.autocast("cuda", half, enabled=mixed):
            logits = network(images)
            if trains:
                labels = torch.empty(batch, dtype=torch.long, device="meta")
                torch.nn.functional.cross_entropy(logits, labels).backward()
        if trains:
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    return sim.record_operations(step)
