"""A pretrained causal language model with its weights, from a folder or the Hugging Face Hub.

Only safetensors are loaded, and no code from a model's repository runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.errors import InputError, missing_extra
from hwbed.core.io.documents import inline
from hwbed.core.io.files import PathText
from hwbed.core.models.catalog import shipped_config, shipped_models
from hwbed.core.models.hub import as_named, is_hub_id, locate
from hwbed.core.settings import Sources
from hwbed.emu.checkpoint.safe_loading import load_weights, loading

MODEL_FILES = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")
"""The endings of weights, configs and tokenizers."""


def require_libraries() -> None:
    if find_spec("torch") is None or find_spec("transformers") is None:
        raise missing_extra("running a language model needs more packages", "torch transformers peft")


def most_tokens(config: Any) -> int:
    """Return the longest sequence that a model with this config reads."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def end_tokens(*sources: Any) -> list[int]:
    """Return the end-of-sequence tokens that these tokenizers and configs name, in their order."""
    named = [getattr(source, "eos_token_id", None) for source in sources]
    ends = [end for each in named for end in (each if isinstance(each, list | tuple) else [each])]
    return [end for end in dict.fromkeys(ends) if end is not None]


def bare_tokens(tokenizer: Any, text: str, **options: Any) -> list[int]:
    """Tokenize a text of any length, and add no start or end token."""
    return list(tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"])


def start_tokens(tokenizer: Any) -> list[int]:
    """Return the BOS token if the tokenizer starts a text with one, and otherwise nothing."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def prompt_tokens(tokenizer: Any, request: str) -> list[int]:
    """Return the tokens that ask a model for a reply, in its chat template if it has one."""
    if not getattr(tokenizer, "chat_template", None):
        return list(tokenizer(request, verbose=False)["input_ids"])
    turn = [{"role": "user", "content": request}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return bare_tokens(tokenizer, text)


def word_tokenizer() -> Any:
    """Return a stand-in that only measures texts: a word, a sign or up to three digits is one token."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<word>": 0, "<end>": 1}, unk_token="<word>"))
    piece = Regex(r"\p{Han}| ?[^\s\p{Han}\P{L}]{1,12}|\p{N}{1,3}| ?\S|\s+")
    words.pre_tokenizer = pre_tokenizers.Split(piece, "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def token_windows(tokenizer: Any, text: str, length: int) -> list[list[int]]:
    """Cut a text into windows of `length` tokens, each led by `start_tokens`. Leftover tokens are dropped."""
    start, tokens = start_tokens(tokenizer), bare_tokens(tokenizer, text)
    own = length - len(start)
    return [start + tokens[end - own : end] for end in range(own, len(tokens) + 1, own)]


@dataclass(frozen=True)
class LanguageModel:
    source: str
    """A folder or a Hugging Face id; or, with no weights, a config's file or a shipped model's name."""

    @property
    def name(self) -> str:
        if not (path := Path(self.source)).is_file():
            return Path(as_named(self.source).name).resolve().name
        return path.absolute().parent.name if path.name == "config.json" else path.stem

    @property
    def _is_shipped(self) -> bool:
        return self.source in shipped_models() and not Path(self.source).is_dir()

    @property
    def is_config_alone(self) -> bool:
        return self._is_shipped or Path(self.source).is_file()

    def any_config(self) -> Any:
        """Return the config, whatever kind of model it is."""
        with self._loading() as transformers:
            if self._is_shipped:
                return transformers.AutoConfig.for_model(**shipped_config(self.source))
            return self._part(transformers.AutoConfig)

    def config(self) -> Any:
        config = self.any_config()
        import transformers

        masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
        has_causal_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if masked or config.is_encoder_decoder or not has_causal_head:
            raise InputError(f"{self.source} is a {config.model_type} model, not a causal language model.")
        if getattr(config, "quantization_config", None):
            raise InputError(f"{self.source} is quantized already. Give its 16-bit checkpoint.")
        return config

    def tokenizer(self) -> Any:
        self._require_files()
        with self._loading() as transformers:
            return self._part(transformers.AutoTokenizer)

    def own_tokenizer(self) -> Any:
        """Return the tokenizer, or None if the model comes without one."""
        if self.is_config_alone:
            return None
        if (folder := Path(self.source)).is_dir() and not any(
            any(folder.glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model", "*.tiktoken")
        ):
            return None
        return self.tokenizer()

    def checked(self) -> tuple[Any, Any]:
        """Return the model, on the CPU as stored, and its tokenizer, once both are known to be sound."""
        self.config()
        tokenizer, model = self.tokenizer(), self.load("cpu", "auto")
        tokens = tokenizer("The first 10 words of a text.")["input_ids"]
        if not tokens or len(tokenizer) > model.get_input_embeddings().num_embeddings:
            raise InputError("its tokenizer is missing, or is another model's.")
        for name, weight in model.named_parameters():
            if not weight.isfinite().all():
                raise InputError(f"{self.source} has NaN or infinite values in {name}.")
        return model, tokenizer

    def most_tokens(self) -> int:
        return most_tokens(self.config())

    def load(self, device: str, dtype: str = "float32", **options: Any) -> Any:
        """Return a fresh copy, ready to evaluate. `options` go to `from_pretrained`.

        On the device "meta" it has no weights, and only its config is read.
        """
        if device == "meta":
            import torch

            from hwbed.sim.torch_step.models import weightless_model

            model = weightless_model(self.config().to_dict(), getattr(torch, dtype))
            if dtype == "float32":  # torch groups experts' products only in bfloat16, and otherwise loops.
                model.set_experts_implementation("eager")
            return model.eval()
        self._require_files()
        with self._loading() as transformers:
            model = load_weights(transformers.AutoModelForCausalLM, self.source, dtype, **options)
        return model.to(device).eval()

    def _require_files(self) -> None:
        if self.is_config_alone:
            raise InputError(
                f"{self.source} has no weights. Give the model's folder, or its Hugging Face id."
            )

    def _part(self, loader: Any) -> Any:
        """Load a config, a tokenizer or a processor."""
        location = locate(self.source)
        return loader.from_pretrained(location.name, revision=location.revision, trust_remote_code=False)

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        require_libraries()
        with loading(self.source) as transformers:
            yield transformers


def _setting(value: Any, info: ValidationInfo) -> LanguageModel:
    if isinstance(value, LanguageModel):
        return value
    sources = Sources.of(info)
    if isinstance(value, str | Path) and (folder := sources.path(value)).is_dir():
        for file in (folder / "config.json", *sorted(folder.glob("*.safetensors"))):
            sources.record(file)
        return LanguageModel(PathText(sources.record_folder(folder, *MODEL_FILES)))
    if isinstance(value, str | Path) and (file := sources.path(value)).suffix == ".json":
        return LanguageModel(PathText(sources.record(file).path))
    if isinstance(value, str) and value.lower() in shipped_models():
        return LanguageModel(value.lower())
    if isinstance(value, str) and is_hub_id(value):
        return LanguageModel(str(value))
    raise InputError(
        f"'{inline(value)}' is not a folder with a model's weights, or a Hugging Face id (owner/name)."
    )


LanguageModelSetting = Annotated[
    LanguageModel, PlainValidator(_setting), PlainSerializer(lambda model: model.source)
]
