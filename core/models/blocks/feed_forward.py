"""Feed-forward blocks: dense, or routed experts with their router and shared experts."""

from dataclasses import replace

from hwbed.core.models.blocks.family import NOTHING, Site, joined
from hwbed.core.models.layers import Experts, Layer, Matrix

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def mlp(site: Site, module: str, width: int, *, routed_width: int = 0) -> Layer:
    """Describe a dense block, or with `routed_width` an expert that takes tokens of that width."""
    names, hidden = site.family.names, routed_width or site.hidden
    gate, up, down = names.expert_projections if routed_width else names.projections
    if site.family.gated:
        inputs = [Matrix(f"{module}.{name}", hidden, width, "outputs", "gate_up_proj") for name in (gate, up)]
    else:
        inputs = [Matrix(f"{module}.{up}", hidden, width, "outputs")]
    biases = len(inputs) * width + hidden if site.config.flag("mlp_bias") else 0
    matrices = (*inputs, Matrix(f"{module}.{down}", width, hidden, "inputs"))
    return Layer(matrices, mlp_width=width, small_parameters=biases, blocks=1)


def dense(site: Site) -> Layer:
    usual = None if site.family.gated else 4 * site.hidden
    width = site.config.size("dense_intermediate_size", "intermediate_size", otherwise=usual)
    return mlp(site, site.family.names.mlp, width)


def routed(site: Site) -> Layer:
    config, names, hidden = site.config, site.family.names, site.hidden
    count, chosen = config.size(*_EXPERT_COUNTS), config.size("num_experts_per_tok")
    if chosen > count:
        raise config.error("num_experts_per_tok", f"{chosen} is more than the {count} experts.")
    width = config.size("moe_intermediate_size", "intermediate_size")
    latent = config.size("moe_latent_size", otherwise=0)
    inside = f"{names.moe}." if names.moe else ""
    expert = mlp(site, f"{inside}experts.0", width, routed_width=latent or hidden)

    matrices = [Matrix(inside + names.router, hidden, count, "none", quantizable=False)]
    if latent:
        matrices.append(Matrix(inside + names.latent[0], hidden, latent, "none"))
        matrices.append(Matrix(inside + names.latent[1], latent, hidden, "none"))
    if config.size("shared_expert_intermediate_size", otherwise=0):  # Qwen's shared expert has a gate.
        matrices.append(Matrix(f"{inside}shared_expert_gate", hidden, 1, "none", quantizable=False))
    shared_width = config.size("shared_expert_intermediate_size", "shared_intermediate_size", otherwise=0)
    shared_width = shared_width or config.size("n_shared_experts", otherwise=0) * width
    shared_module = inside + names.shared if names.shared_within_moe else names.shared
    shared = mlp(site, shared_module, shared_width) if shared_width else NOTHING

    small = count if site.family.router_bias else 0
    if config.flag("latent_moe_use_norm"):
        small += latent
    experts = Experts(count, chosen, expert.matrices, expert.small_parameters)
    return replace(joined(Layer(tuple(matrices), experts=experts, small_parameters=small), shared), blocks=1)


def has_experts(site: Site) -> bool:
    config, index = site.config, site.index
    if not config.size(*_EXPERT_COUNTS, otherwise=0):
        if config.get("num_experts_per_tok") and all(config.get(key) is None for key in _EXPERT_COUNTS):
            raise config.error("num_experts_per_tok", "the config does not say how many experts there are.")
        return False
    if site.is_mtp:
        return site.family.mtp is not None and not site.family.mtp.dense
    if config.items("mlp_layer_types"):
        kind = config.of_layer("mlp_layer_types", index)
        if kind not in ("dense", "sparse", "moe", "hash_moe"):
            raise config.error("mlp_layer_types", f"cannot cost feed-forward blocks of the type '{kind}'.")
        return bool(kind != "dense")
    if config.get("moe_layers") is not None:
        return index in config.items("moe_layers")
    if isinstance(config.get("moe_layer_freq"), list):
        return bool(config.of_layer("moe_layer_freq", index))
    return (
        index >= config.size("first_k_dense_replace", otherwise=0)
        and index % config.size("moe_layer_freq", otherwise=1) == 0
        and (index + 1) % config.size("decoder_sparse_step", otherwise=1) == 0
        and index not in config.items("mlp_only_layers")
    )


def dense_or_routed(site: Site) -> Layer:
    return routed(site) if has_experts(site) else dense(site)
