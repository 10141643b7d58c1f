"""The hardware view's jobs: scoring pictures by crops and outlines, and asking about each whole picture."""

import math
from itertools import count

import numpy as np

from hwbed.core.io.code_setting import Code
from hwbed.core.study import Context
from hwbed.methods.detailmaster import questions
from hwbed.methods.detailmaster.items import Item
from hwbed.methods.detailmaster.records import CLASSES, SCENE
from hwbed.methods.detailmaster.rules import Rules
from hwbed.methods.detailmaster.scenes import random_scenes
from hwbed.methods.detailmaster.scoring import work_by_picture
from hwbed.methods.detailmaster.study import inputs
from hwbed.methods.detailmaster.study.settings import DetailMaster
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms


def _counts(items: list[Item], rules: Rules) -> tuple[int, int, int]:
    """Return a picture's items, its characters, and the views that the judge reads if all are found."""
    views = {("crop", item.character) for item in items if item.kind in CLASSES}
    views |= {("outlines", "") for item in items if item.kind == "relation"}
    if rules.location == "judge":
        views |= {("outline", item.character) for item in items if item.kind == "location"}
    whole = rules.boxes != "detector" or any(item.kind in SCENE for item in items)
    return len(items), len({item.character for item in items} - {""}), len(views) + whole


def jobs(settings: DetailMaster, context: Context) -> Jobs:
    rules = settings.rules.as_rules
    work = work_by_picture(inputs.records_of(settings, context), rules)
    pictures = [[item for _, _, item in own] for own in work.values()]
    items, characters, views = np.mean([_counts(each, rules) for each in pictures], axis=0).tolist()
    decided = ("presence",) if rules.location == "judge" else ("presence", "location")
    asked = float(np.mean([sum(item.kind not in decided for item in each) for each in pictures]))
    rows = min(max(math.ceil(asked / max(views, 1)), 1), settings.judge.batch_size)
    models = inputs.models(settings.model_copy(update={"matcher": None}), context.device)
    picture, shades, judge = random_scenes(1, 4, 0)[0].picture(), count(), models["judge"]
    is_own = any(isinstance(each.model, Code) for each in (settings.judge, settings.detector))
    resident = [] if is_own else [judge._model, models["detector"]._model]
    texts = [questions.attribute(item) for item in pictures[0]]

    def asking(batch: int) -> Call:
        judge._batch_size = batch
        return Call(lambda: judge.ask(picture, (texts * batch)[:batch], questions.ANSWER_TOKENS), resident)

    def reading(_: int) -> Call:
        def read() -> object:
            picture.putpixel((0, 0), (next(shades) % 256, 0, 0))  # The judge would know the same picture.
            return judge.ask(picture, texts[:1], 1)

        return Call(read, resident)

    def detecting(_: int) -> Call:
        names = [f"star {number}" for number in range(max(round(characters), 1))]
        return Call(lambda: models["detector"].detect(picture, names), resident)

    total, batches = len(pictures), math.ceil(items / settings.judge.batch_size)
    wide = items / batches  # The baseline's batches are fuller, since all its questions share one view.
    boxes = 0 if rules.boxes == "detector" else math.ceil(characters / rows) * questions.BOX_TOKENS
    answers = total * (max(views, asked / rows) + boxes / questions.ANSWER_TOKENS)
    terms = Terms(
        method="DetailMaster",
        baseline="the judge alone",
        job=f"scoring {total:,} pictures of {items:,.0f} items each",
        batch_key="judge.batch_size",
        batch=rows,
        left_out="generating the pictures, loading the models, and the matcher",
    )
    return Jobs(
        terms,
        [
            Step("reading a view", reading, total * views, total, "not"),
            Step("a view's questions", asking, method=answers),
            Step(
                "a picture's questions",
                lambda batch: asking(math.ceil(batch * wide / rows)),
                baseline=total * batches,
            ),
            Step("detecting the characters", detecting, method=total, grows="not"),
        ],
    )
