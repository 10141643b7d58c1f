"""The window experiment: pictures drawn from the start of each prompt, against those drawn from all of it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.detailmaster.items import Item
from hwbed.methods.detailmaster.panel import convened
from hwbed.methods.detailmaster.rules import Rules
from hwbed.methods.detailmaster.scenes import CORNERS, random_scenes
from hwbed.methods.detailmaster.scoring import scored
from hwbed.methods.detailmaster.study.control import mixed_up
from hwbed.methods.detailmaster.study.exact import ExactJudge, drawn_from
from hwbed.methods.detailmaster.study.settings import DetailMaster
from hwbed.methods.detailmaster.truncation import start_of, token_ends, tokenizer_of
from hwbed.methods.shared.torch_setup import seed_of

_EXACT = "The exact judge gives the answer key's verdict on every item"
_RULES = Rules(boxes="detector")


@dataclass(frozen=True)
class Drawn:
    settings: DetailMaster
    window: int | None
    """None reads the whole prompt."""

    def run(self, context: Context) -> Result:
        own, tokenizer = self.settings.window, tokenizer_of(self.settings.tokenizer)
        scenes = random_scenes(own.scenes, len(CORNERS), seed_of(context, "described scenes"))
        records, guesses = [scene.faithful() for scene in scenes], seed_of(context, "guesses")
        drawn = {}
        for at, record in enumerate(records):
            prompt = record.polished_prompt
            read = start_of(tokenizer, prompt, self.window) if self.window else prompt
            drawn[record.key] = drawn_from(read, np.random.default_rng([guesses, at]))
        pictures, judge, tables = {key: scene.picture() for key, scene in drawn.items()}, ExactJudge(), {}
        with convened(judge, judge, None, None) as panel:
            items = scored(panel, records, pictures, _RULES, context.progress).items
            if self.window == own.tokens:
                tables["mixed_up"] = _counted(mixed_up(panel, records, pictures, _RULES, items))
        truths = {key: scene.truths() for key, scene in drawn.items()}
        rows = items[["image", *Item._fields]].itertuples(index=False, name=None)
        answers = [Item(*item) in truths[image] for image, *item in rows]
        tokens = np.mean([len(token_ends(tokenizer, record.polished_prompt)) for record in records])
        return Result(
            {"score": float(items["passed"].mean()), "prompt_tokens": float(tokens)},
            {"drawn": _counted(items), **tables},
            checks={_EXACT: items["passed"].equals(pd.Series(answers, dtype="boolean"))},
        )


def _counted(items: pd.DataFrame) -> pd.DataFrame:
    return items[["image", "dimension", "passed"]]
