"""The default judge: its name, and its dimensions, so that it can be priced with nothing downloaded."""

from typing import Any

JUDGE = "Qwen/Qwen2.5-VL-7B-Instruct"
"""The paper's judge. It gives boxes in pixels, as scoring asks, and its licence is Apache 2.0."""

_TEXT = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6},
}
_VISION = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
}
_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT = (
    "system : You are a helpful assistant . user : {% for part in messages[0]['content'] %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %} assistant :"
)


def for_pictures() -> Any:
    """Return the class of Qwen2.5-VL's processor, without its part for videos, which needs torchvision."""
    import transformers

    class ForPictures(transformers.Qwen2_5_VLProcessor):  # type: ignore[misc]
        @classmethod
        def get_attributes(cls) -> list[str]:
            return ["image_processor", "tokenizer"]

    return ForPictures


def outline() -> tuple[Any, Any]:
    """Return the judge's config, and a processor that makes a token of each word. They only price it."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"<word>": 0, "<end>": 1}, unk_token="<word>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>", extra_special_tokens=[*_MARKS.values()]
    )
    marks = {name: tokenizer.convert_tokens_to_ids(mark) for name, mark in _MARKS.items()}
    config = transformers.AutoConfig.for_model(
        "qwen2_5_vl", text_config=_TEXT, vision_config=_VISION, **marks
    )
    pixels = transformers.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=3584 * 3584)
    return config, for_pictures()(pixels, tokenizer, chat_template=_CHAT)
