"""A prompt as the public tokens on either side of a private passage."""

from dataclasses import dataclass, field
from typing import Any, Self

from hwbed.core.errors import InputError
from hwbed.methods.pearl.retrieval import Tokens
from hwbed.methods.shared.language.model import bare_tokens, start_tokens

TEMPLATE = "{document}\n\n{question}"
_SLOT = "\ue000"  # a private-use character, which marks the passage's place in the chat template


def checked_template(template: str) -> str:
    if not isinstance(template, str) or template.count("{document}") != 1 or "{question}" not in template:
        raise InputError(f"the template needs {{document}} once, and {{question}}; got {template!r}.")
    return template


@dataclass(frozen=True)
class Prompt:
    head: Tokens
    tail: Tokens
    question: str = field(default="", compare=False)

    @classmethod
    def of(cls, tokenizer: Any, template: str, question: str) -> Self:
        if not isinstance(question, str) or not question.strip():
            raise InputError(f"the question must be text that is not empty; got {question!r}.")
        sides = checked_template(template).split("{document}")
        text = _SLOT.join(side.replace("{question}", question).replace(_SLOT, "") for side in sides)
        if chat := getattr(tokenizer, "chat_template", None):
            turn = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        head, tail = (tuple(bare_tokens(tokenizer, side)) for side in text.split(_SLOT))
        if not chat:
            head = (*start_tokens(tokenizer), *head)
        if not tail:
            raise InputError("with no chat template, the template must go on after {document}.")
        return cls(head, tail, question)

    def __len__(self) -> int:
        return len(self.head) + len(self.tail)
