"""The `tft-dsg` study's cells."""

from dataclasses import dataclass, field
from functools import lru_cache
from uuid import UUID, uuid4

import numpy as np
import pandas as pd
import torch

from hwbed.core.study import Context, Result
from hwbed.methods.shared.torch_setup import seed_of, seeded
from hwbed.methods.tft_dsg.grounder import Grounder
from hwbed.methods.tft_dsg.scans import box_of
from hwbed.methods.tft_dsg.study import relation_task
from hwbed.methods.tft_dsg.study.corpus import Corpus, corpus_of
from hwbed.methods.tft_dsg.study.settings import ARMS, FULL, TftDsg
from hwbed.methods.tft_dsg.text import TextEncoder

_FROZEN = "Training leaves the frozen point encoder's weights the same, bit for bit"
_DRAWN_POINTS = 3000


@dataclass(frozen=True)
class Shared:
    """Names the data and the pretrained encoder that all of a run's arms and seeds have in common."""

    settings: TftDsg = field(compare=False)
    run: UUID = field(default_factory=uuid4)


def _model(settings: TftDsg, text: TextEncoder, arm: str, context: Context) -> Grounder:
    return Grounder(text, seed=seed_of(context, "model"), **settings.network.model_dump(), **ARMS[arm])


def _pretrained(settings: TftDsg, corpus: Corpus, context: Context, steps: int) -> Grounder:
    model = _model(settings, TextEncoder(settings.text_encoder.source, device=context.device), FULL, context)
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


def _scored(split: str, answers: pd.DataFrame) -> list[dict[str, object]]:
    subsets = {
        "all": answers,
        "unique": answers[answers["same_class"] == 1],
        "multiple": answers[answers["same_class"] > 1],
    }
    subsets |= {str(kind): own for kind, own in answers.groupby("kind") if kind not in ("", *subsets)}
    return [{"split": split, "subset": name, **_scores(own)} for name, own in subsets.items() if len(own)]


def _examples(model: Grounder, corpus: Corpus) -> dict[str, pd.DataFrame]:
    """Take the first sentence about each of the first three test scenes, right or wrong."""
    test, points, boxes = next(iter(corpus.tests.values())), [], []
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


@dataclass(frozen=True)
class Arm:
    shared: Shared
    name: str

    def run(self, context: Context) -> Result:
        settings = self.shared.settings
        corpus, pretrained = prepared(self.shared, context.seed, context.device)
        model = _model(settings, pretrained.text_encoder, self.name, context)
        model._take_encoder(pretrained)
        budget = settings.training.model_dump(exclude={"pretraining_steps"})
        losses = model.fit(corpus.scans, corpus.train, **budget, progress=context.progress)
        answers = {split: model.evaluate(corpus.scans, own) for split, own in corpus.tests.items()}
        tables = {"scores": pd.DataFrame([row for pair in answers.items() for row in _scored(*pair)])}
        files, main = {}, next(iter(answers.values()))
        if self.name == settings.arms[0] and not context.repeat:
            tables |= {"answers": main, **_examples(model, corpus)}
            files["model.safetensors"] = model._bytes()
        weights = sum(each.numel() for each in model._network.parameters() if each.requires_grad)
        last_loss = float(np.mean(losses[-len(losses) // 10 :]))
        metrics = _scores(main) | {"trained_weights": weights, "last_loss": last_loss}
        encoders = (each._network.encoder.parameters() for each in (model, pretrained))
        return Result(metrics, tables, files, {_FROZEN: all(map(torch.equal, *encoders))})


@dataclass(frozen=True)
class Relations:
    settings: TftDsg
    features: str

    def run(self, context: Context) -> Result:
        table, rng = self.settings.relations, context.rng("relation scenes")
        with seeded(context, "relation weights"):
            scores = relation_task.accuracies(self.features, table, rng, context.device, context.progress)
        return Result(scores)
