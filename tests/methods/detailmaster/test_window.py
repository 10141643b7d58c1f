"""The window experiment: its faultless generator and exact judge, its control, and its price."""

from itertools import product

import detailmaster_parts as parts
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hwbed
from hwbed.methods import detailmaster as dm
from hwbed.methods.detailmaster import scenes
from hwbed.methods.detailmaster.boxes import REGIONS, iou
from hwbed.methods.detailmaster.default_judge import JUDGE
from hwbed.methods.detailmaster.panel import convened
from hwbed.methods.detailmaster.study import claims, control, exact, generator_cost, window
from hwbed.methods.detailmaster.study.settings import DetailMaster
from hwbed.methods.detailmaster.truncation import start_of


def test_the_generator_follows_what_it_reads_and_guesses_the_rest():
    [scene] = scenes.random_scenes(1, 4, 0)
    prompt = scene.faithful().polished_prompt
    assert exact.drawn_from(prompt, np.random.default_rng(0)).truths() == scene.truths()
    cut = prompt[: prompt.index(" part")]  # The first place is not finished.
    guessed = [exact.drawn_from(cut, np.random.default_rng(seed)) for seed in range(20)]
    assert {each.shapes[0].colour for each in guessed} == {scene.shapes[0].colour}
    assert len({each.shapes[0].region for each in guessed}) > 4 < len({each.looks for each in guessed})


def test_a_window_holds_its_special_tokens_too():
    assert [start_of(parts.clip_tokenizer(77), "abc def", size) for size in (6, 8)] == ["abc d", "abc def"]


def test_the_exact_judge_names_small_and_large_blocky_shapes():
    for (name, radius), region in zip(product(scenes.CORNERS, (54, 66)), REGIONS, strict=False):
        shape = scenes.Shape(name, "yellow", region, radius)
        [box] = exact.ExactJudge().detect(scenes.Scene("", (shape,), (1, 1, 1)).picture(), [name])
        assert iou(box, shape.box) > 0.6


def test_the_control_changes_a_tenth_of_the_pictures_and_a_blind_judge_misses_it():
    made = scenes.random_scenes(10, 2, 0)
    records, rules = [each.faithful() for each in made], dm.Rules(boxes="detector")
    pictures = {record.key: scene.picture() for record, scene in zip(records, made, strict=True)}
    blind = parts.Scripted(dict.fromkeys(scenes.CORNERS, (0, 0, 99, 99)))
    for judge, changed in ((exact.ExactJudge(), {records[9].key}), (blind, set())):
        items = dm.evaluate(records, pictures, detector=judge, judge=judge, rules=rules).items
        with convened(judge, judge, None, None) as panel:
            mixed = control.mixed_up(panel, records, pictures, rules, items)
        assert set(items.loc[items["passed"] != mixed["passed"], "image"]) == changed
    assert [each.verdict for each in claims.decided("", items, items, mixed, 2)] == ["inconclusive"] * 2


def test_the_quick_scenario_keeps_its_headline_when_another_window_fails(tmp_path, monkeypatch):
    def failing(tokenizer, text, size):
        assert size != 9, "planted"
        return start_of(tokenizer, text, size)

    monkeypatch.setattr(window, "start_of", failing)
    parts.clip_tokenizer(77).save_pretrained(tmp_path)
    sizes = {"window": {"scenes": 4, "others": [9]}, "tokenizer": str(tmp_path), "hardware.gpus": ["l40s"]}
    results = hwbed.run("detailmaster", overrides=sizes, device="cpu", jobs=1)
    assert len(results.failures) == 1 and set(results.claims.query("kind == 'check'")["verdict"]) == {"holds"}
    scores = results.overview["scores_by_window"].groupby("reads")["score"].mean()
    assert scores["all"] == 1 > 0.8 > scores["77"]
    payoff, headline = results.overview["payoff"].iloc[0], results.claims.set_index("role").loc["headline"]
    assert headline["measured"].startswith(payoff["measured_gain"])
    assert 100 * (4608 / 4173 - 1) < payoff["break_even_gain_percent"] < 100 * ((4608 / 4173) ** 2 - 1)


def test_a_priced_block_has_the_products_of_those_in_diffusers():
    import diffusers

    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        flux = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
        picture, text = torch.zeros(1, 4096, 64), torch.zeros(1, 512, 4096)
        flux(picture, text, torch.zeros(1, 768), torch.zeros(1), torch.zeros(4096, 3), torch.zeros(512, 3))
        theirs = counter.get_total_flops()
        generator_cost.Block()(torch.zeros(1, 4096 + 512, generator_cost.WIDTH))
    assert counter.get_total_flops() - theirs == pytest.approx(theirs / 2, rel=0.01)


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({}, ("window", "audit")),
        ({"judge": JUDGE}, ("audit", "validation")),
        (
            {"validation": {"scenes": 2}, "construction": {}},
            ("audit", "validation", "construction"),
        ),
        ({"images": ".", "construction": {"max_tokens": 9}}, ("audit", "evaluation")),
    ],
)
def test_the_parts_follow_the_settings_and_the_judge_is_the_papers(given, chosen):
    settings = DetailMaster.model_validate(given)
    assert (settings.chosen, settings.judge.model) == (chosen, JUDGE)
