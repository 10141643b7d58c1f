"""A cell's model with its cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


def seeded_cases(settings: Pearl, context: Context) -> Iterator[list[Case]]:
    rng = context.rng("identifiers")
    for topic in topics(settings, context.rng("questions")):
        yield [planted(topic, planting, settings.repeated_share, rng) for planting in PLANTINGS]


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

    def prepared(self, context: Context) -> Iterator[tuple[Case, dict[str, str], Groups]]:
        """Yield each case with the noiseless arms' answers, and the shards that all the other arms share."""
        for cases in seeded_cases(self.settings, context):
            prompt, question = self.prompt(cases[0]), cases[0].topic.question
            sizes = self.settings.shards, self.settings.width
            indexes = [Index(self.tokenizer, case.documents, *sizes) for case in cases]
            unaided, *ordinary = self.greedy(prompt, [(), *(index.best(question) for index in indexes)])
            for case, index, text in zip(cases, indexes, ordinary, strict=True):
                groups = Groups(self.model, self.tokenizer, prompt, index.retrieve(question), None)
                yield case, {arms.NO_CONTEXT: unaided, arms.NON_PRIVATE: text}, groups
