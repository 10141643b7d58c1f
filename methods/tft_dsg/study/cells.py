"""The `tft-dsg` study's cells."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from uuid import UUID, uuid4

import numpy as np
import pandas as pd
import torch

from hwbed.core.study import Context, Result
from hwbed.methods.shared.experiment.arms import run_arms
from hwbed.methods.shared.torch_setup import seed_of, seeded
from hwbed.methods.tft_dsg.grounder import Grounder
from hwbed.methods.tft_dsg.scans import box_of
from hwbed.methods.tft_dsg.study import relation_task
from hwbed.methods.tft_dsg.study.corpus import Corpus, corpus_of
from hwbed.methods.tft_dsg.study.settings import ARMS, CONTROL, PLAIN, RelationTable, TftDsg
from hwbed.methods.tft_dsg.text import TextEncoder

_FROZEN = "Training leaves the frozen point encoder's weights the same, bit for bit"
_DRAWN_POINTS = 3000


@dataclass(frozen=True)
class Shared:
    """Names the data and the pretrained encoder that all of a run's arms and seeds have in common."""

    settings: TftDsg = field(compare=False)
    run: UUID = field(default_factory=uuid4)


def _model(settings: TftDsg, text: TextEncoder, modules: dict[str, Any], seed: int) -> Grounder:
    return Grounder(text, seed=seed, **settings.network.model_dump(), **modules)


def _pretrained(settings: TftDsg, corpus: Corpus, context: Context, steps: int) -> Grounder:
    text = TextEncoder(settings.text_encoder.source, device=context.device)
    model = _model(settings, text, PLAIN, seed_of(context, "model"))
    model.pretrain({each.scene_id: corpus.scans[each.scene_id] for each in corpus.train}, steps=steps)
    return model


@lru_cache(maxsize=1)
def prepared(shared: Shared, seed: int, device: str) -> tuple[Corpus, Grounder]:
    """Each worker makes these once, and all make the same."""
    settings, context = shared.settings, Context(seed, device=device)
    corpus = corpus_of(settings, context)
    return corpus, _pretrained(settings, corpus, context, settings.training.pretraining_steps)


def _scores(answers: pd.DataFrame) -> dict[str, float]:
    shares = {
        "acc_25": answers["box_iou"] >= 0.25,
        "acc_50": answers["box_iou"] >= 0.5,
        "miou": answers["mask_iou"],
        "recall_25": answers["best_box_iou"] >= 0.25,
        "recall_50": answers["best_box_iou"] >= 0.5,
        "best_miou": answers["best_mask_iou"],
        "class_chance": 1 / answers["same_class"],
    }
    counts = {"proposals": answers["proposals"].mean(), "sentences": len(answers)}
    return {name: 100 * float(each.mean()) for name, each in shares.items()} | counts


def _scored(answers: pd.DataFrame) -> list[dict[str, object]]:
    subsets = {
        "all": answers,
        "unique": answers[answers["same_class"] == 1],
        "multiple": answers[answers["same_class"] > 1],
    }
    subsets |= {str(kind): own for kind, own in answers.groupby("kind") if kind not in ("", *subsets)}
    return [{"subset": name, **_scores(own)} for name, own in subsets.items() if len(own)]


def _examples(model: Grounder, corpus: Corpus) -> dict[str, pd.DataFrame]:
    """Take the first sentence about each of the first three test scenes, right or wrong."""
    test, points, boxes = corpus.test, [], []
    for name in list(dict.fromkeys(each.scene_id for each in test))[:3]:
        reference, scan = next(each for each in test if each.scene_id == name), corpus.scans[name]
        drawn = slice(None, None, -(-len(scan.points) // _DRAWN_POINTS))
        table = pd.DataFrame(np.hstack([scan.points, scan.colours])[drawn].round(3), columns=list("xyzrgb"))
        points.append(table.assign(scene_id=name))
        true = box_of(scan.points[scan.objects[reference.object_id]])
        for which, box in (("true", true), ("predicted", model.ground(scan, reference.text).box)):
            corners = dict(zip(("x0", "y0", "z0", "x1", "y1", "z1"), box.flat, strict=True))
            boxes.append({"scene_id": name, "text": reference.text, "box": which} | corners)
    return {"example_points": pd.concat(points, ignore_index=True), "example_boxes": pd.DataFrame(boxes)}


def _between(context: Context, place: int, places: int) -> Callable[[float], None]:
    return lambda done: context.progress((place + done) / places)


@dataclass(frozen=True)
class Arms:
    """One seed: the shared start, and then each arm."""

    shared: Shared

    def _start(self, corpus: Corpus, pretrained: Grounder, context: Context) -> Grounder:
        settings, budget = self.shared.settings, self.shared.settings.training
        if not budget.shared_steps:
            return pretrained
        model = _model(settings, pretrained.text_encoder, PLAIN, seed_of(context, "start"))
        model._take_encoder(pretrained)
        model.fit(
            corpus.scans,
            corpus.train,
            steps=budget.shared_steps,
            batch_size=budget.batch_size,
            learning_rate=budget.learning_rate,
            progress=_between(context, 0, len(settings.arms) + 1),
        )
        return model

    def _trained(self, arm: str, corpus: Corpus, start: Grounder, context: Context) -> Result:
        settings, budget = self.shared.settings, self.shared.settings.training
        model = _model(settings, start.text_encoder, ARMS[arm], seed_of(context, "model"))
        if budget.shared_steps:
            model._take_weights(start)
        else:
            model._take_encoder(start)
        share = budget.control_share if arm == CONTROL else 1
        losses = model.fit(
            corpus.scans,
            corpus.train_of(share),
            steps=max(round(share * budget.steps), 1),
            batch_size=budget.batch_size,
            learning_rate=budget.learning_rate,
            progress=_between(context, settings.arms.index(arm) + 1, len(settings.arms) + 1),
        )
        answers, files = model.evaluate(corpus.scans, corpus.test), {}
        weights = sum(each.numel() for each in model._network.parameters() if each.requires_grad)
        last_loss = float(np.mean(losses[-len(losses) // 10 :]))
        scores = pd.DataFrame({"arm": arm} | row for row in _scored(answers))
        tables = {"scores": scores.assign(trained_weights=weights, last_loss=last_loss)}
        if arm == settings.arms[0] and not context.repeat:
            tables |= {"answers": answers, **_examples(model, corpus)}
            files["model.safetensors"] = model._bytes()
        encoders = (each._network.encoder.parameters() for each in (model, start))
        return Result(_scores(answers), tables, files, {_FROZEN: all(map(torch.equal, *encoders))})

    def run(self, context: Context) -> Result:
        corpus, pretrained = prepared(self.shared, context.seed, context.device)
        start = self._start(corpus, pretrained, context)
        runs = run_arms(self.shared.settings.arms, lambda arm: self._trained(arm, corpus, start, context))
        results = list(runs.finished.values())
        scores = pd.concat([each.tables["scores"] for each in results], ignore_index=True)
        whole = Result(
            {f"{arm}_acc_50": each.metrics["acc_50"] for arm, each in runs.finished.items()},
            {**results[0].tables, "scores": scores},
            results[0].files,
            {_FROZEN: all(each.checks[_FROZEN] for each in results)},
        )
        return runs.reported(whole)


@dataclass(frozen=True)
class Relations:
    settings: TftDsg
    features: str

    def run(self, context: Context) -> Result:
        table, rng = self.settings.relations or RelationTable(), context.rng("relation scenes")
        with seeded(context, "relation weights"):
            scores = relation_task.accuracies(self.features, table, rng, context.device, context.progress)
        return Result(scores)
