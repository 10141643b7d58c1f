"""Counts the parameters of vision and audio encoders, with their projectors into the language model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hwbed.core.models.hf_config import Config


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _two_linears(inputs: int, middle: int, outputs: int) -> int:
    return _linear(inputs, middle) + _linear(middle, outputs)


def _vit_layer(hidden: int, width: int) -> int:
    """Attention, an ungated feed-forward block and two norms, all with biases."""
    return 4 * _linear(hidden, hidden) + _two_linears(hidden, width, hidden) + 4 * hidden


def _gated_layer(hidden: int, width: int) -> int:
    """Attention, a gated feed-forward block and two norms, without biases."""
    return hidden * (4 * hidden + 3 * width + 2)


def _side(vision: Config, key: str) -> int:
    """Some configs give a square's size as [height, width]."""
    return vision.fixing(**{key: vision.of_layer(key, 0)}).size(key)


def _patch_inputs(vision: Config) -> int:
    return 3 * _side(vision, "patch_size") ** 2 * vision.size("temporal_patch_size", otherwise=1)


def _vit(vision: Config) -> int:
    """CLIP, SigLIP and their kin, with a table of positions."""
    hidden, patches = (
        vision.size("hidden_size"),
        (_side(vision, "image_size") // _side(vision, "patch_size")) ** 2,
    )
    layers = vision.size("num_hidden_layers") * _vit_layer(hidden, vision.size("intermediate_size"))
    if vision.get("model_type") == "siglip_vision_model" and vision.get("vision_use_head") is not False:
        layers += _vit_layer(hidden, vision.size("intermediate_size")) - hidden  # the head that pools
    return _linear(_patch_inputs(vision), hidden) + patches * hidden + layers + 2 * hidden


def _pixtral(vision: Config) -> int:
    hidden = vision.size("hidden_size")
    layers = vision.size("num_hidden_layers") * _gated_layer(hidden, vision.size("intermediate_size"))
    return _linear(_patch_inputs(vision), hidden) + layers


def _gemma3(vision: Config, text: int) -> int:
    return _vit(vision) + vision.size("hidden_size") * (text + 1)


def _gemma4(vision: Config, text: int) -> int:
    hidden = vision.size("hidden_size")
    layer = _gated_layer(hidden, vision.size("intermediate_size")) + 2 * hidden + 2 * vision.size("head_dim")
    inputs = _patch_inputs(vision) + 2 * vision.size("position_embedding_size")
    return hidden * (inputs + text) + vision.size("num_hidden_layers") * layer


def _conformer_layer(hidden: int) -> int:
    """Two feed-forward blocks, five attention matrices and a gated convolution."""
    return (16 + 5 + 3) * hidden**2


def _gemma4_audio(audio: Config, text: int) -> int:
    hidden, outputs = audio.size("hidden_size"), audio.size("output_proj_dims")
    layers = audio.size("num_hidden_layers") * _conformer_layer(hidden)
    return hidden**2 + layers + _linear(hidden, outputs) + outputs * text


def _gemma3n_audio(audio: Config, text: int) -> int:
    hidden = audio.size("hidden_size")
    return audio.size("conf_num_hidden_layers") * _conformer_layer(hidden) + hidden * (1024 + text)


def _glm4v(vision: Config, text: int) -> int:
    hidden, outputs = vision.size("hidden_size"), vision.size("out_hidden_size")
    patches = (vision.size("image_size") // vision.size("patch_size")) ** 2
    merger = _linear(4 * hidden, outputs) + outputs * (outputs + 2 + 3 * vision.size("intermediate_size"))
    inputs = _linear(_patch_inputs(vision), hidden) + (patches + 2) * hidden
    return inputs + vision.size("depth") * _gated_layer(hidden, outputs) + merger


def _internvl(vision: Config, text: int) -> int:
    return _vit(vision) + _two_linears(4 * vision.size("hidden_size"), text, text)


def _kimi(vision: Config, text: int) -> int:
    hidden = vision.size("vt_hidden_size", "hidden_size")
    width = vision.size("vt_intermediate_size", "intermediate_size")
    wider_heads = 4 * hidden * (vision.size("qkv_hidden_size", otherwise=hidden) - hidden)
    layers = vision.size("vt_num_hidden_layers", "num_hidden_layers") * (
        _vit_layer(hidden, width) + wider_heads
    )
    patches = vision.size("init_pos_emb_height") * vision.size("init_pos_emb_width")
    inputs = _linear(_patch_inputs(vision), hidden) + patches * hidden
    return inputs + layers + 4 * hidden + _two_linears(4 * hidden, 4 * hidden, text)


def _llama4(vision: Config, text: int) -> int:
    middle, outputs = vision.size("projector_input_dim"), vision.size("projector_output_dim")
    adapter = vision.size("intermediate_size") * middle + outputs**2
    return _vit(vision) + adapter + vision.size("vision_output_dim") * text


def _llava(vision: Config, text: int) -> int:
    encoder = _pixtral(vision) if vision.get("model_type") == "pixtral" else _vit(vision)
    return encoder + _two_linears(vision.size("hidden_size"), text, text)


def _minimax_m3(vision: Config, text: int) -> int:
    hidden = vision.size("hidden_size")
    layers = vision.size("num_hidden_layers") * _vit_layer(hidden, vision.size("intermediate_size"))
    projector = _two_linears(hidden, text, text) + _two_linears(4 * text, text, text)
    return (_patch_inputs(vision) + 2) * hidden + layers + projector


def _mistral3(vision: Config, text: int) -> int:
    hidden = vision.size("hidden_size")
    return _pixtral(vision) + hidden * (1 + 4 * hidden + text) + text**2


def _qwen2_vl(vision: Config, text: int) -> int:
    hidden = vision.size("embed_dim")
    layers = vision.size("depth") * _vit_layer(hidden, int(hidden * vision.number("mlp_ratio")))
    merger = 2 * hidden + _two_linears(4 * hidden, 4 * hidden, vision.size("hidden_size", otherwise=text))
    return _patch_inputs(vision) * hidden + layers + merger


def _qwen2_5_vl(vision: Config, text: int) -> int:
    hidden, width = vision.size("hidden_size"), vision.size("intermediate_size")
    layers = vision.size("depth") * (_gated_layer(hidden, width) + 5 * hidden + 2 * width)
    merger = hidden + _two_linears(4 * hidden, 4 * hidden, vision.size("out_hidden_size", otherwise=text))
    return _patch_inputs(vision) * hidden + layers + merger


def _qwen3_vl(vision: Config, text: int) -> int:
    hidden = vision.size("hidden_size")
    layers = vision.size("depth") * _vit_layer(hidden, vision.size("intermediate_size"))
    merger = _two_linears(4 * hidden, 4 * hidden, vision.size("out_hidden_size", otherwise=text))
    deep_mergers = len(vision.items("deepstack_visual_indexes")) * (merger + 8 * hidden)
    inputs = _linear(_patch_inputs(vision), hidden) + vision.size("num_position_embeddings") * hidden
    return inputs + layers + 2 * hidden + merger + deep_mergers


def _step(vision: Config, text: int) -> int:
    hidden = vision.size("width", "hidden_size")
    sizes = vision.fixing(
        hidden_size=hidden,
        num_hidden_layers=vision.size("layers", "num_hidden_layers"),
        intermediate_size=round(hidden * vision.number("mlp_ratio")),
    )
    convolutions = _linear(9 * hidden, 2 * hidden) + _linear(18 * hidden, 4 * hidden)
    return _vit(sizes) + convolutions + 4 * hidden * text


class _Tower(NamedTuple):
    parameters: Callable[[Config, int], int]
    """Takes the tower's config and the language model's hidden size."""
    defaults: Mapping[str, Any]
    always: bool = False
    """Every checkpoint has it, even if a shortened config leaves it out."""


def _vit_sizes(layers: int, hidden: int, width: int, image: int, patch: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "image_size": image,
        "patch_size": patch,
    }


_CLIP = _vit_sizes(12, 768, 3072, 224, 16)
_PIXTRAL = _vit_sizes(24, 1024, 4096, 1024, 16)
_QWEN = {"depth": 32, "patch_size": 14, "temporal_patch_size": 2}
_QWEN3 = _Tower(_qwen3_vl, {**_QWEN, "num_position_embeddings": 2304})
_GLM4V = _Tower(_glm4v, {"temporal_patch_size": 2})
_INTERNVL = _Tower(_internvl, _vit_sizes(24, 1024, 4096, 448, 14))
_KIMI = _Tower(_kimi, {"init_pos_emb_height": 64, "init_pos_emb_width": 64, "patch_size": 14})
_LLAMA4_ADAPTER = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 4096)

_VISION: Mapping[str, _Tower] = {
    "gemma3": _Tower(_gemma3, _CLIP),
    "gemma4": _Tower(_gemma4, {"head_dim": 64, "position_embedding_size": 10_240}),
    "glm4v": _GLM4V,
    "glm4v_moe": _GLM4V,
    "internvl": _INTERNVL,
    "internvl_chat": _INTERNVL,
    "kimi_k25": _KIMI,
    "kimi_k3": _KIMI,
    "kimi_vl": _KIMI,
    # The published checkpoints' sizes, which are not the defaults of transformers
    "llama4": _Tower(_llama4, {**_vit_sizes(34, 1408, 5632, 336, 14), **_LLAMA4_ADAPTER}, always=True),
    "llava": _Tower(_llava, _CLIP),
    "llava_next": _Tower(_llava, _CLIP),
    "llava_onevision": _Tower(_llava, _CLIP),
    "minimax_m3_vl": _Tower(_minimax_m3, {"temporal_patch_size": 2}),
    "mistral3": _Tower(_mistral3, _PIXTRAL),
    "qwen2_5_vl": _Tower(_qwen2_5_vl, {**_QWEN, "hidden_size": 3584, "intermediate_size": 3420}),
    "qwen2_vl": _Tower(_qwen2_vl, {**_QWEN, "embed_dim": 1280, "mlp_ratio": 4}),
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "step3p7": _Tower(_step, {**_vit_sizes(47, 1536, 8960, 728, 14), "mlp_ratio": 8960 / 1536}, always=True),
}
_AUDIO: Mapping[str, _Tower] = {
    "gemma3n": _Tower(_gemma3n_audio, {"conf_num_hidden_layers": 12, "hidden_size": 1536}),
    "gemma4": _Tower(_gemma4_audio, {"hidden_size": 1024, "num_hidden_layers": 12, "output_proj_dims": 1536}),
}


def count_towers(outer: Config, text_hidden: int) -> tuple[int, list[str]]:
    """Return the parameters of the towers, and a note for each that is assumed or left out."""
    parameters, notes = 0, []
    for sense, known in (("vision", _VISION), ("audio", _AUDIO)):
        key, tower = f"{sense}_config", known.get(outer.text("model_type"))
        stated = outer.get(key) is not None
        if tower is not None and (stated or tower.always):
            defaults = _PIXTRAL if outer.part(key).get("model_type") == "pixtral" else tower.defaults
            parameters += tower.parameters(outer.part(key, defaults), text_hidden)
            if not stated:
                notes.append(f"The config has no {key}, so the {sense} tower has the family's usual size.")
        elif stated:
            notes.append(f"The memory of the model's {sense} tower is not counted.")
    return parameters, notes
