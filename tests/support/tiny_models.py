"""Small models with random weights, made by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{number}" for number in range(62)]


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes | {"vocab_size": 64, "initializer_range": 0.1} | changes)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_embd=32, n_layer=1, n_head=2, vocab_size=64, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def bloom():
    torch.manual_seed(0)
    return transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=64, n_layer=1)).eval()


def mixtral(width=48):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": width,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=64, num_local_experts=2)
    return transformers.MixtralForCausalLM(config).eval()


def tokenizer(bos=False):
    made = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(["?", "<s>", *WORDS])}, unk_token="?")
    )
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    if bos:
        made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>")


def bert(folder):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "chair", "table", "lamp", "left", "of"]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=40, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
