"""The constants of a torch step's time. Each belongs to a family of kernels, a kind of GPU, or the host.

`PRIORS` are round figures from how the kernels work. `fitted.json` holds them as fitted to published steps,
with the errors on sources left out of the fit. `python3 run.py reference steps` writes it.
"""

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

Constants = Mapping[str, float]

TENSOR_CORE_SHARES = {
    "product": 1.0,
    "unaligned_product": 0.4,
    "convolution": 0.9,
    "convolution_backward": 0.75,
    "convolution_1x1": 0.9,
    "convolution_1x1_backward": 0.75,
    "grouped_convolution": 0.5,
    "grouped_convolution_backward": 0.3,
    "flash_attention": 0.8,
    "flash_attention_backward": 0.7,
    "efficient_attention": 0.5,
    "efficient_attention_backward": 0.3,
}
"""The share of a large product's rate that each family reaches on whole tiles."""

CYCLES_PER_ELEMENT = {
    "pointwise": 0.1,
    "strided": 0.6,
    "transposing": 1.0,
    "foreach": 0.1,
    "reduction": 0.3,
    "layer_norm": 0.6,
    "layer_norm_backward": 0.8,
    "batch_norm": 0.3,
    "batch_norm_training": 0.5,
    "batch_norm_training_channels_last": 0.3,
    "softmax": 0.7,
    "pooling": 0.7,
    "indexing": 1.0,
    "sorting": 10.0,
    "depthwise": 0.2,
    "depthwise_backward": 0.3,
    "depthwise_channels_last": 0.08,
    "depthwise_channels_last_backward": 0.15,
}
"""One multiprocessor's cycles for each element, in the families that do not use tensor cores."""

PASSES = {
    "product": 1.0,
    "convolution": 1.0,
    "attention": 1.0,
    "transposes": 2.0,
    "transposes_1x1": 1.0,
    "pointwise": 1.0,
    "strided": 1.0,
    "transposing": 1.2,
    "foreach": 1.1,
    "reduction": 1.0,
    "layer_norm": 1.0,
    "layer_norm_backward": 1.67,
    "batch_norm": 1.0,
    "batch_norm_training": 1.6,
    "softmax": 1.2,
    "pooling": 1.2,
    "indexing": 1.2,
    "sorting": 2.0,
    "depthwise": 1.1,
    "fused": 1.0,
}
"""A family's traffic over that of reading each input and writing each result once. The longest name
that is part of the family's applies. `transposes` are cuDNN's, of images with their channels first."""

PRIORS: Constants = {
    **{f"share.{name}": value for name, value in TENSOR_CORE_SHARES.items()},
    **{f"cycles.{name}": value for name, value in CYCLES_PER_ELEMENT.items()},
    **{f"passes.{name}": value for name, value in PASSES.items()},
    "cycles.fused": 0.2,
    # FlashAttention 2 lacks the instructions that Hopper and later need for their full rate.
    "share.attention_on_hopper": 0.65,
    # Under a long load, over the profile's calibrated rate of products. A GeForce's is over its datasheet's.
    "products.hbm": 1.0,
    "products.gddr": 1.0,
    "products.geforce": 0.95,
    # The share of the datasheet's bandwidth that a plain copy reaches.
    "bandwidth.hbm": 0.85,
    "bandwidth.gddr": 0.8,
    "bandwidth.geforce": 0.9,
    "cache.bytes_per_cycle": 16.0,
    "cache.usable_share": 0.6,
    "host.kernel_us": 15.0,
    "host.view_us": 4.0,
    "host.tensor_us": 0.5,
    "host.wait_us": 15.0,
    # NCCL's large messages, over the rate of the serving engines' all-reduce.
    "links.speedup": 1.3,
    # What a kernel loses for each second that a collective runs beside it.
    "links.contention": 0.2,
}


@functools.cache
def fitted() -> dict[str, Any]:
    """Return `constants`, and `bands`: the factors on an estimate that hold nine in ten measurements."""
    found: dict[str, Any] = json.loads((resources.files(__package__) / "fitted.json").read_text("utf-8"))
    return found
