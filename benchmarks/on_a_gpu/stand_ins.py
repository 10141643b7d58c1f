"""Makes small models with random weights, and a text, so that no study has to download one."""

import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).resolve().parents[2]
TEXT = ROOT / "docs/architecture.md"


def _llama(folder: Path) -> None:
    """Its tokenizer can spell anything."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    made.train(
        [str(TEXT)], trainers.BpeTrainer(vocab_size=1024, initial_alphabet=alphabet, show_progress=False)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=made).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, vocab_size=1024, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def stand_in(name: str, folder: Path) -> str:
    """Return the path of the model or text that studies.yaml calls `$name`. It is made once."""
    if name == "text":
        return str(TEXT)
    if not (made := folder / name).exists():
        sys.path.append(str(ROOT / "tests/support"))
        import detailmaster_parts
        import tiny_models

        makers = {"llama": _llama, "bert": tiny_models.bert}
        (unfinished := folder / f"{name}.part").mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        (makers.get(name) or getattr(detailmaster_parts, name))(unfinished)
        unfinished.rename(made)
    return str(made)
