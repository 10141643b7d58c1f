"""The hardware view's jobs for the window experiment: a generator that reads long prompts, or their start.

The generator has FLUX.1's dimensions, in bfloat16: a T5-XXL encoder, and 57 blocks that attend over the
prompt's tokens and the picture's together. Its pipeline pads every prompt to the window.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hwbed.core.study import Context
from hwbed.methods.detailmaster.study.settings import DetailMaster
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms

LONG_WINDOW = 512
PATCHES = 4096
"""Of a picture of 1,024 pixels a side."""
BLOCKS, WIDTH, HEADS = 57, 3072, 24
PARAMETERS = 11.9e9 + 4.76e9
"""The blocks', and the encoder's."""
_T5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
_T5_LAYERS, _DENOISING_STEPS, _PICTURES, _BATCH = 24, 28, 800, 2


class Block(nn.Module):
    """The products and the attention of one block. Its rotary positions and its gates are left out."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.project(functional.layer_norm(tokens, [WIDTH])).unflatten(-1, (3, HEADS, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = tokens + self.down(functional.gelu(self.up(functional.layer_norm(tokens, [WIDTH]))))
        return result


def _calling(module: Any, inputs: Tensor) -> Call:
    """A step is one layer. The others' weights count in the estimate, and a timed check goes without them."""
    module = module.to(inputs.device, torch.bfloat16).eval()
    others = int(PARAMETERS) - sum(each.numel() for each in module.parameters())
    resident = [torch.empty(others, dtype=torch.bfloat16, device="meta")] if inputs.is_meta else []
    return Call(torch.no_grad()(lambda: module(inputs)), [module, *resident])


def _encoding(device: str, window: int, batch: int) -> Call:
    import transformers

    with torch.device(device):
        layer = transformers.T5EncoderModel(transformers.T5Config.from_dict(_T5 | {"num_layers": 1}))
        return _calling(layer, torch.zeros(batch, window, dtype=torch.long))


def _denoising(device: str, window: int, batch: int) -> Call:
    with torch.device(device):
        return _calling(Block(), torch.zeros(batch, window + PATCHES, WIDTH, dtype=torch.bfloat16))


def jobs(settings: DetailMaster, context: Context) -> Jobs:
    short, steps = settings.window.tokens, []
    for name, build, count in (
        ("a layer of the text encoder", _encoding, _PICTURES * _T5_LAYERS),
        ("a block of the generator", _denoising, _PICTURES * _DENOISING_STEPS * BLOCKS),
    ):
        long, cut = (partial(build, context.device, window) for window in (LONG_WINDOW, short))
        steps.append(Step(f"{name}, long window", long, method=count / _BATCH))
        steps.append(Step(f"{name}, short window", cut, baseline=count / _BATCH))
    terms = Terms(
        method="the faultless generator's long window",
        baseline="a short one",
        job=f"making {_PICTURES} pictures in {_DENOISING_STEPS} steps, at FLUX.1's size, with a window of "
        f"{LONG_WINDOW} tokens in place of {short}",
        batch_key="pictures at once",
        batch=_BATCH,
        gain="^A generator that reads the whole prompt",
        left_out="decoding the pictures, the blocks' rotary positions and gates, and scoring",
    )
    return Jobs(terms, steps)
