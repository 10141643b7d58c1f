"""Blocks that keep a state of fixed size for each request, sized as vLLM caches them.

The convolution's state is its last inputs, at 16 bits. The FLOPs are derived from the equations.
"""

from hwbed.core.models.blocks.family import Site
from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import Layer, Matrix, Recurrence


def _element_bytes(config: Config, key: str) -> int:
    name = config.text(key, "auto")
    if name not in ("auto", "bfloat16", "float16", "float32"):
        raise config.error(key, f"cannot cost a recurrent state of the type '{name}'.")
    return 4 if name == "float32" else 2


def _convolution_bytes(width: int, kernel: int) -> int:
    return 2 * (kernel - 1) * width


def mamba(site: Site) -> Layer:
    config, hidden = site.config, site.hidden
    inner, state, kernel = (
        config.size("mamba_expand") * hidden,
        config.size("mamba_d_state"),
        config.size("mamba_d_conv"),
    )
    rank = -(-hidden // 16) if config.get("mamba_dt_rank", "auto") == "auto" else config.size("mamba_dt_rank")
    matrices = (
        Matrix("mamba.in_proj", hidden, 2 * inner, "outputs", quantizable=False),
        Matrix("mamba.x_proj", inner, rank + 2 * state, "inputs", quantizable=False),
        Matrix("mamba.dt_proj", rank, inner, "outputs", quantizable=False),
        Matrix("mamba.out_proj", inner, hidden, "inputs", quantizable=False),
    )
    state_bytes = _convolution_bytes(inner, kernel) + 2 * inner * state
    small = inner * (state + kernel + 2 + config.flag("mamba_conv_bias")) + rank + 2 * state
    recurrence = Recurrence("mamba", inner, state_bytes, 7 * inner * state, inner)
    return Layer(matrices, recurrence=recurrence, small_parameters=small, blocks=1)


def mamba2(site: Site) -> Layer:
    config, hidden, module = site.config, site.hidden, site.family.names.recurrence
    heads, state, kernel = (config.size(key) for key in ("mamba_n_heads", "mamba_d_state", "mamba_d_conv"))
    if config.get("mamba_d_head", "auto") == "auto":
        inner = config.size("mamba_d_ssm", otherwise=config.size("mamba_expand") * hidden)
    else:
        inner = heads * config.size("mamba_d_head")
    width = inner + 2 * config.size("mamba_n_groups") * state
    matrices = (
        Matrix(f"{module}.in_proj", hidden, inner + width + heads, "outputs"),
        Matrix(f"{module}.out_proj", inner, hidden, "inputs"),
    )
    state_bytes = _convolution_bytes(width, kernel) + inner * state * _element_bytes(
        config, "mamba_ssm_cache_dtype"
    )
    small = 3 * heads + width * (kernel + config.flag("mamba_conv_bias"))
    if config.flag("mamba_rms_norm"):
        small += inner
    recurrence = Recurrence("mamba2", heads, state_bytes, 5 * inner * state, width)
    return Layer(matrices, recurrence=recurrence, small_parameters=small, blocks=1)


def gated_delta(site: Site) -> Layer:
    """Qwen3-Next's checkpoints name the fused products, and Qwen3.5's their parts."""
    config, hidden = site.config, site.hidden
    key_heads, key_width = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
    heads, value_width = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    kernel, values = config.size("linear_conv_kernel_dim"), heads * value_width
    width = 2 * key_heads * key_width + values
    matrices = (
        Matrix("linear_attn.in_proj_qkv", hidden, width, "outputs", "in_proj_qkvz"),
        Matrix("linear_attn.in_proj_z", hidden, values, "outputs", "in_proj_qkvz"),
        # These are narrower than a block of FP8.
        Matrix("linear_attn.in_proj_b", hidden, heads, "outputs", "in_proj_ba", quantizable=False),
        Matrix("linear_attn.in_proj_a", hidden, heads, "outputs", "in_proj_ba", quantizable=False),
        Matrix("linear_attn.out_proj", values, hidden, "inputs"),
    )
    state = values * key_width
    state_bytes = _convolution_bytes(width, kernel) + state * _element_bytes(config, "mamba_ssm_dtype")
    recurrence = Recurrence("gated-delta", key_heads, state_bytes, 7 * state, width)
    return Layer(
        matrices, recurrence=recurrence, small_parameters=width * kernel + 2 * heads + value_width, blocks=1
    )


def kda(site: Site) -> Layer:
    """Kimi Delta Attention, whose state is 32-bit."""
    config, hidden, linear = site.config, site.hidden, site.config.part("linear_attn_config")
    heads = linear.size("num_heads", otherwise=config.size("linear_num_heads"))
    head_width = linear.size("head_dim", otherwise=config.size("linear_head_dim"))
    kernel = linear.size("short_conv_kernel_size", otherwise=config.size("linear_conv_kernel_dim"))
    inner = heads * head_width

    def low_rank(name: str) -> list[Matrix]:
        return [
            Matrix(f"self_attn.{name}_a_proj", hidden, head_width, "outputs", "in_proj", most_shards=1),
            Matrix(f"self_attn.{name}_b_proj", head_width, inner, "outputs"),
        ]

    full_gate = [Matrix("self_attn.g_proj", hidden, inner, "outputs", "in_proj")]
    matrices = (
        *(Matrix(f"self_attn.{name}_proj", hidden, inner, "outputs", "in_proj") for name in "qkv"),
        *(full_gate if linear.flag("use_full_rank_gate") else low_rank("g")),
        *low_rank("f"),
        Matrix("self_attn.b_proj", hidden, heads, "outputs", quantizable=False),
        Matrix("self_attn.o_proj", inner, hidden, "inputs"),
    )
    state_bytes = _convolution_bytes(3 * inner, kernel) + 4 * inner * head_width
    recurrence = Recurrence("kda", heads, state_bytes, 7 * inner * head_width, 3 * inner)
    small = 3 * inner * kernel + inner + heads + head_width
    return Layer(matrices, recurrence=recurrence, small_parameters=small, blocks=1)


def short_convolution(site: Site) -> Layer:
    """LFM2's gated convolution."""
    hidden, kernel = site.hidden, site.config.size("conv_L_cache")
    matrices = (
        Matrix("conv.in_proj", hidden, 3 * hidden, "outputs"),
        Matrix("conv.out_proj", hidden, hidden, "inputs"),
    )
    flops = 2 * hidden * (kernel + 1)
    recurrence = Recurrence("convolution", hidden, _convolution_bytes(hidden, kernel), flops, hidden)
    biases = 5 * hidden if site.config.flag("conv_bias") else 0
    return Layer(matrices, recurrence=recurrence, small_parameters=hidden * kernel + biases, blocks=1)
