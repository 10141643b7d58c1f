"""Describes a model from its Hugging Face `config.json`."""

import re
from dataclasses import replace

from hwbed.core.io.documents import Document
from hwbed.core.models.blocks.family import FULL, LINEAR, Family, Site, joined
from hwbed.core.models.families import FAMILIES
from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import Layer, LayerGroup, Matrix
from hwbed.core.models.model import Model
from hwbed.core.models.positions import max_length, rope_bytes, yarn_length
from hwbed.core.models.precision import grouped
from hwbed.core.models.quantization.stored import as_stored
from hwbed.core.models.towers import count_towers

MOST_LAYERS = 1000
_GENERATORS = ("CausalLM", "ConditionalGeneration", "LMHeadModel", "ChatModel")
_DRAFTS = re.compile("eagle|medusa|dflash|dspark|speculator|_assistant", re.IGNORECASE)
_UNKNOWN_ATTENTION = {
    "cross_attention_layers": "cross-attention layers",
    "dsa_config": "this kind of sparse attention",
    "use_cla": "keys that are shared across layers",
}
_OLD_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}


def model_from_config(document: Document, name: str, sidecar: Document | None = None) -> Model:
    """Describe the model. `sidecar` is its `hf_quant_config.json`, if it has one."""
    outer = Config(document)
    _refuse_drafts(outer)
    text = outer.section("text_config") or outer.section("llm_config") or outer
    family = _family(text, outer)
    defaults = family.defaults if text is outer else {**family.nested_defaults, **family.defaults}
    config = _with_layer_count(Config(text.document, defaults, family.aliases))
    hidden, vocab = config.size("hidden_size"), config.size("vocab_size")

    sites = [_site(config, family, index, kind) for index, kind in enumerate(_layer_types(config, family))]
    layers = [_layer(site) for site in sites]
    if not any(layer.attention for layer in layers):
        raise config.error("layer_types", "cannot cost a model that has no attention in any layer.")
    tables, others = family.extra_parameters(config) if family.extra_parameters else (0, 0)
    if family.positions == "learned":
        tables += config.size("max_position_embeddings") * hidden
    towers, tower_notes = count_towers(outer, hidden)
    model = Model(
        name=name,
        hidden_size=hidden,
        vocab_size=vocab,
        max_length=max_length(config),
        groups=grouped(enumerate(layers)),
        head=Matrix("lm_head", hidden, vocab, "outputs"),
        tied_head=_is_tied(config, outer),
        table_parameters=vocab * hidden + tables,
        small_parameters=_norm_parameters(family, hidden) + others,
        tower_parameters=towers,
        rope_bytes=rope_bytes(site for site, layer in zip(sites, layers, strict=True) if layer.attention),
        mtp=_mtp(config, family),
        yarn_length=yarn_length(config),
        notes=(*family.notes, *tower_notes),
        model_type=config.text("model_type"),
    )
    return as_stored(model, outer, config, sidecar, family.names.layers)


def _refuse_drafts(outer: Config) -> None:
    marks = [key for key in ("draft_vocab_size", "speculators_model_type", "eagle_config") if outer.get(key)]
    marks += [key for key in ("architectures", "model_type") if _DRAFTS.search(str(outer.get(key, "")))]
    if marks:
        problem = "this is a draft model for speculative decoding, such as EAGLE, and cannot be served alone."
        raise outer.error(marks[0], f"{problem} Give the model that it drafts for.")


def _family(text: Config, outer: Config) -> Family:
    kind = text.text("model_type") or outer.text("model_type")
    if not kind:
        raise text.error("model_type", "this is required, and missing. Is this a Hugging Face config.json?")
    classes = outer.texts("architectures")
    family = FAMILIES.get(kind) or FAMILIES.get(f"{kind}_text")
    if family is None:
        named = f"'{kind}'" + "".join(f" ({name})" for name in classes[:1])
        raise text.error(
            "model_type", f"cannot cost the architecture {named}. Known: {', '.join(sorted(FAMILIES))}."
        )
    if classes and not classes[0].endswith(_GENERATORS):
        raise outer.error("architectures", f"cannot cost {classes[0]}: it does not generate text.")
    for key, what in _UNKNOWN_ATTENTION.items():
        if text.get(key):
            raise text.error(key, f"cannot cost '{kind}' with {what}.")
    return family


def _is_tied(config: Config, outer: Config) -> bool:
    """Either level of a config can tie the head. The family's default holds only if neither has the key."""
    key = "tie_word_embeddings"
    if outer.get(key) is None:
        return config.flag(key)
    return outer.flag(key) or replace(config, defaults={}).flag(key)


def _with_layer_count(config: Config) -> Config:
    listed = len(config.items("layer_types")) or len(config.text("hybrid_override_pattern"))
    count = config.size("num_hidden_layers", otherwise=listed or None)
    if count > MOST_LAYERS:
        raise config.error(
            "num_hidden_layers", f"{count:,} layers are more than the limit of {MOST_LAYERS:,}."
        )
    return config.fixing(num_hidden_layers=count)


def _layer_types(config: Config, family: Family) -> list[str]:
    count, listed = config.size("num_hidden_layers"), config.texts("layer_types")
    if not listed:
        return [family.layer_type(config, index) for index in range(count)]
    if len(listed) not in (count, count + _mtp_count(config, family)):
        raise config.error("layer_types", f"{len(listed)} entries for {count} layers.")
    kinds = [_OLD_LAYER_TYPES.get(kind, kind) for kind in listed[:count]]
    for kind, written in zip(kinds, listed, strict=False):
        if kind not in family.mixers:
            known = ", ".join(family.mixers)
            raise config.error(
                "layer_types", f"cannot cost layers of the type '{written}'. This family has: {known}."
            )
    return kinds


def _site(config: Config, family: Family, index: int, kind: str) -> Site:
    site = Site(config, family, index, kind, config.size("hidden_size"), config.size("num_hidden_layers"))
    own = dict(family.layer_keys(site)) if family.layer_keys else {}
    if overrides := config.section("per_layer_config"):
        for key in (str(index), f"{index:02}", f"{index:03}"):
            own |= overrides.part(key).document.data
    return replace(site, config=replace(config, fixed={**config.fixed, **own})) if own else site


def _norm_parameters(family: Family, hidden: int) -> int:
    return 2 * hidden if family.norm_bias else hidden


def _layer(site: Site) -> Layer:
    family = site.family
    layer = joined(family.mixers[site.kind](site), family.feed_forward(site))
    norms = family.norms_per_layer * layer.blocks // 2
    return replace(
        layer, small_parameters=layer.small_parameters + norms * _norm_parameters(family, site.hidden)
    )


def _mtp_count(config: Config, family: Family) -> int:
    if family.mtp is None:
        return 0
    count = config.size(family.mtp.count_key, otherwise=0)
    if count > MOST_LAYERS:
        raise config.error(
            family.mtp.count_key, f"{count:,} layers are more than the limit of {MOST_LAYERS:,}."
        )
    return count


def _mtp(config: Config, family: Family) -> tuple[LayerGroup, ...]:
    """Each module joins a token's embedding to the last hidden state. It uses the model's table and head."""
    if (mtp := family.mtp) is None:
        return ()
    hidden, first = config.size("hidden_size"), config.size("num_hidden_layers")
    projection = Matrix(mtp.projection, 2 * hidden, hidden, mtp.split, quantizable=mtp.quantizable)
    entry = Layer((projection,), small_parameters=3 * hidden, blocks=0)
    return tuple(
        LayerGroup(
            (index,), joined(entry, *(_layer(_site(config, family, index, kind)) for kind in mtp.kinds))
        )
        for index in range(first, first + _mtp_count(config, family))
    )
