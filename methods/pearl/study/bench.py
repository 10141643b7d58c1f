"""A cell's model with its cases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

from hwbed.core.study import Context
from hwbed.methods.pearl.groups import Groups
from hwbed.methods.pearl.prompts import Prompt
from hwbed.methods.pearl.retrieval import Index, Tokens
from hwbed.methods.pearl.study import arms
from hwbed.methods.pearl.study.cases import PLANTINGS, Case, planted, topics
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.shared.language.decoding import Decoder
from hwbed.methods.shared.language.model import end_tokens


def seeded_cases(settings: Pearl, context: Context) -> Iterator[Case]:
    rng = context.rng("identifiers")
    for topic in topics(settings, context.rng("questions")):
        yield from (planted(topic, planting, settings.repeated_share, rng) for planting in PLANTINGS)


@dataclass(frozen=True)
class Bench:
    settings: Pearl
    model: Any
    tokenizer: Any

    @classmethod
    def of(cls, settings: Pearl, context: Context) -> Self:
        return cls(settings, settings.load(context.device), settings.model.tokenizer())

    def prompt(self, case: Case) -> Prompt:
        return Prompt.of(self.tokenizer, self.settings.template, case.topic.question)

    def greedy(self, prompt: Prompt, passages: Sequence[Tokens]) -> list[str]:
        """Return the likeliest answer from each passage, with no privacy."""
        decoder = Decoder(self.model, [passage + prompt.tail for passage in passages], shared=prompt.head)
        ends = end_tokens(self.tokenizer, self.model.generation_config)
        said = decoder.greedy(self.settings.max_tokens, ends, len(self.tokenizer))
        return [self.tokenizer.decode(tokens, skip_special_tokens=True).strip() for tokens in said]

    def reworded(self, case: Case) -> Iterator[tuple[str, Case, Groups]]:
        """Yield each other request for a case's identifier, with the shards that it retrieves."""
        index = Index(self.tokenizer, case.documents, self.settings.shards, self.settings.width)
        for wording in self.settings.rewordings:
            asked = case.reworded(wording)
            passages = index.retrieve(asked.topic.question)
            yield wording, asked, Groups(self.model, self.tokenizer, self.prompt(asked), passages, None)

    def _noiseless(self, prompt: Prompt, index: Index) -> dict[str, str]:
        texts = self.greedy(prompt, [(), index.best(prompt.question)])
        return dict(zip((arms.NO_CONTEXT, arms.NON_PRIVATE), texts, strict=True))

    def prepared(
        self, context: Context
    ) -> Iterator[tuple[float, Case, Callable[[], dict[str, str]], Groups]]:
        """Yield the share done after each case, the case, its noiseless answers, and its shards."""
        cases = list(seeded_cases(self.settings, context))
        for number, case in enumerate(cases, start=1):
            prompt = self.prompt(case)
            index = Index(self.tokenizer, case.documents, self.settings.shards, self.settings.width)
            groups = Groups(self.model, self.tokenizer, prompt, index.retrieve(prompt.question), None)
            yield number / len(cases), case, cache(partial(self._noiseless, prompt, index)), groups
