"""DetailMaster's regions, records, reply readers, scoring, intervals and construction, with oracles."""

import json
import sqlite3
from collections import Counter
from contextlib import closing, nullcontext

import numpy as np
import pandas as pd
import pytest
import tiny_models
from detailmaster_parts import Oracle, Scripted, record
from PIL import Image
from scipy import stats

from hwbed.core.errors import InputError
from hwbed.methods import detailmaster as dm
from hwbed.methods.detailmaster import pictures, rates, replies, scenes
from hwbed.methods.detailmaster.items import items_of
from hwbed.methods.detailmaster.study.claims import more_passes

BLANK = Image.new("RGB", (200, 100), "grey")
DOG = {"dog": (10, 70, 50, 95)}


def scored(model, records=None, images=None, *, matcher=None, cache=None, **rules):
    images = {"own_a.jpg": BLANK} if images is None else images
    options = {"matcher": matcher, "cache": cache, "rules": dm.Rules(**rules)}
    return dm.evaluate(records or [record()], images, detector=model, judge=model, **options)


def verdicts(result):
    return {row.kind: None if row.passed is pd.NA else row.passed for row in result.items.itertuples()}


@pytest.mark.parametrize(
    ("box", "region"),
    [
        ((0.05, 0.05, 0.35, 0.35), "upper left"),
        ((0.4, 0.4, 0.6, 0.6), "middle"),
        ((0.35, 0.35, 0.45, 0.45), "upper"),
        ((0, 0, 0.5, 0.5), None),
        ((0.1, 0, 0.5, 0.1), None),  # Exactly 0.75 is not enough.
    ],
)
def test_regions(box, region):
    assert dm.region_of(box) == region
    assert dm.region_of(np.multiply(box, (640, 200) * 2), size=(640, 200)) == region


@pytest.mark.parametrize("box", [(0.5, 0, 0.5, 1), (0, 0, np.nan, 1), (0, 0, 1), (10, 10, 90, 90)])
def test_a_bad_box_is_refused(box):
    with pytest.raises(InputError, match="box"):
        dm.region_of(box)


def test_the_real_slice_has_its_counts_and_is_written_back_unchanged(data, tmp_path):
    path = data / "detailmaster/mini_200.json"
    records = dm.read_records(path)
    every, last = (
        Counter(item.kind for each in records for item in items_of(each, repeated_names=rule))
        for rule in ("all", "last")
    )
    same = {"presence": 734, "location": 415, "relation": 968, "background": 200, "light": 200, "style": 200}
    assert every == same | {"object": 1161, "animal": 654, "person": 640}
    assert last == same | {"object": 1079, "animal": 459, "person": 573}
    dm.write_records(records, tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())


def test_records_as_a_list_or_lines_and_their_faults(tmp_path):
    path, plain = tmp_path / "b.json", record(note="kept").model_dump(mode="json")
    path.write_text(f"{json.dumps(plain)}\r\n\r\n{json.dumps(plain)}\r\n", encoding="utf-16")
    assert dm.read_records(path) == [record(note="kept")] * 2
    with pytest.raises(InputError, match="exists"):
        dm.write_records([record()], path)
    attributes = [{"main_character": "dog", "characteristics_list": ["brown"], "cls": "animals"}]
    for text, message in (
        ("[]", "no records"),
        ("[\n{,", "line 2: not valid JSON"),
        (json.dumps([plain, plain | {"character_attributes": attributes}]), "record 2.*0.cls.*'animal'"),
        (json.dumps([plain | {"polished_prompt": " "}]), "polished_prompt: this text is empty"),
        (json.dumps([plain | {"image_id": "pets/a.jpg"}]), "image_id"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            dm.read_records(path)


def test_replies_are_read_strictly():
    answers = {
        True: ["Yes", " yes.", "**Yes**, it is", "YES\nIt is."],
        False: ["No.", "No, there is no dog", "No, its eyes are"],
        None: ["", "Its eyes are blue", "Yesterday", "Yes and no", "Yes. No.", "No one can tell", "Not sure"],
    }
    for answer, texts in answers.items():
        assert [replies.yes_or_no(text) for text in texts] == [answer] * len(texts)
    qwen = '```json\n[{"bbox_2d": [20, 10, 100, 102], "label": "dog"}]\n```'
    assert (
        replies.box(qwen, (200, 100)) == replies.box("[0.1, 0.1, 0.5, 1]", (200, 100)) == (20, 10, 100, 100)
    )
    for text in (
        "[10+10, 10, 90, 90]",
        "[90, 10, 20, 90]",
        "[0, 0, 90, 900]",
        "[0, 0, NaN, 9]",
        "[1, 2, 3]",
        "9",
    ):
        assert replies.box(text, (200, 100)) is None
    for text in (
        "The main characters are a dog, a cat and a ball.",
        "Here:\n1. dog\n2. cat\n3. ball\n4. dog",
    ):
        assert replies.phrases(text) == ["dog", "cat", "ball"]
    assert replies.phrases('["dog", "ca') is replies.phrases("I see a dog. It runs.") is None
    assert replies.sentences("It is dim. It is dim. The sun has") == ["It is dim."]
    assert [replies.character_class(text) for text in ("An animal.", "not a person")] == ["animal", None]


def test_an_absent_character_fails_and_an_unreadable_reply_is_not_a_no():
    absent = dict.fromkeys(["presence", "animal", "location", "relation"], False) | {"light": True}
    assert verdicts(scored(Scripted())) == absent
    result = scored(Scripted(DOG, {"brown": "Its eyes are brown", "sunny": "No"}))
    assert verdicts(result) == {
        "presence": True,
        "animal": None,
        "location": True,
        "light": False,
        "relation": True,
    }
    animal = result.scores().set_index("kind").loc["animal"]
    assert np.isnan(animal["score"]) and (animal["unscorable"], animal["if_unscorable_fail"]) == (1, 0)
    assert result.unscorable == 0.2


def test_the_judge_sees_the_crop_and_the_red_box_with_y_over_the_height():
    result = scored(model := Scripted(DOG), boxes="detector", location="judge")
    views = {
        kind: next(v for v, q in model.asked if q == text)
        for kind, text in result.items[["kind", "question"]].values[1:]
    }
    assert views["animal"].size == (40, 25) and views["light"].tobytes() == BLANK.tobytes()
    assert views["location"].getpixel((10, 70)) == views["relation"].getpixel((49, 94)) == (255, 0, 0)
    assert "[0.05, 0.70, 0.25, 0.95]" in result.items["question"][2] and len(model.asked) == 4
    assert verdicts(scored(Scripted(DOG, {"red box": "No"}), location="regions"))["location"]


@pytest.mark.parametrize(
    ("box", "position", "passed"),
    [
        (DOG["dog"], "The lower left part of the image", True),
        ((0, 10, 130, 100), "The left part of the image", True),  # No region holds 75% of it.
        ((0, 10, 130, 100), "The right part of the image", False),
        (DOG["dog"], "Beside the gate", False),  # The judge's answer.
    ],
)
def test_by_default_the_box_decides_a_location_that_names_a_region(box, position, passed):
    wrong = "No" if passed or "gate" in position else "Yes"
    located = record(character_locations=[{"main_character": "dog", "position": position}])
    assert verdicts(scored(Scripted({"dog": box}, {"red box": wrong}), [located]))["location"] == passed


class LikesWide:
    def match(self, image, names):
        return [image.width / 1000]


@pytest.mark.parametrize(
    ("rule", "reply", "matcher", "present", "box"),
    [
        ("official", "[8, 70, 50, 95]", None, True, (8, 70, 50, 95)),
        ("official", "[10, 70, 38, 95]", None, False, None),  # An IoU of exactly 0.7.
        ("official", "Over there", None, None, None),
        ("similarity", "[100, 0, 200, 50]", LikesWide(), True, (100, 0, 200, 50)),
        ("similarity", "[100, 0, 110, 50]", LikesWide(), True, DOG["dog"]),
        ("similarity", "[100, 0, 200, 50]", None, True, DOG["dog"]),
        ("similarity", "Over there", None, True, DOG["dog"]),
        ("detector", "[8, 70, 50, 95]", None, True, DOG["dog"]),
    ],
)
def test_each_rule_for_boxes(rule, reply, matcher, present, box):
    with pytest.warns(UserWarning, match="biased down") if present is None else nullcontext():
        result = scored(Scripted(DOG, {"bounding box": reply}), boxes=rule, location="judge", matcher=matcher)
    assert result.items["box"][0] == box
    assert verdicts(result) == dict.fromkeys(["presence", "animal", "location", "relation"], present) | {
        "light": True
    }


def test_the_bounds_span_what_the_official_rule_hides():
    cast = [{"main_character": n, "characteristics_list": [], "cls": "animal"} for n in ("dog", "cat")]
    records = [record(character_attributes=cast)]
    with pytest.warns(UserWarning, match="biased down"):
        presence = scored(Scripted(DOG), records, boxes="official").scores().iloc[0]
    assert presence[["score", "if_unscorable_fail", "if_unscorable_pass"]].tolist() == [0, 0, 0.5]
    assert scored(Scripted(DOG), records, boxes="detector").scores()["score"][0] == 0.5


def test_bad_rules_and_ids_that_would_share_a_picture_are_refused(tmp_path):
    BLANK.save(tmp_path / "own_1.jpg")
    twins, models = [record("1.jpg"), record("1.png")], {"detector": Scripted(), "judge": Scripted()}
    for call, message in (
        (lambda: dm.Rules(mini="false"), "True or False"),
        (lambda: dm.evaluate(twins[:1], tmp_path, **models, rules={"mini": True}), "made with `Rules"),
        (lambda: dm.validate(**models, rules={}), "made with `Rules"),
        (lambda: dm.evaluate(twins, tmp_path, **models), "share one picture"),
        (lambda: dm.generate(twins, print, tmp_path / "new", name="mine"), "share one picture"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_repeated_names_both_ways():
    entries = [
        {"main_character": "dog", "characteristics_list": t, "cls": "animal"}
        for t in (["big", "old"], ["wet"])
    ]
    for rule, expected in (("all", [3, 1 / 3]), ("last", [1, 0])):
        model = Scripted(DOG, {"big": "No", "wet": "No"})
        table = scored(model, [record(character_attributes=entries)], repeated_names=rule).scores()
        assert table[["items", "score"]].values[:2].tolist() == [[1, 1], expected]


def test_records_that_share_a_picture_count_once_and_mini_mode_takes_their_targets():
    records = [record(mini_bench_target=target) for target in ("animal", "entity_relationship")]
    assert len(scored(Scripted(DOG), records).items) == 5
    result = scored(Scripted(DOG), records, mini=True)
    assert verdicts(result) == {"animal": True, "relation": True} and result.items["image"].nunique() == 1
    table = scored(Scripted(), records, mini=True).scores()
    assert table["score"].tolist() == [0, 0] and table["among_found"].isna().all()
    with pytest.raises(InputError, match="no mini_bench_target"):
        scored(Scripted(), mini=True)


def test_missing_and_broken_pictures_are_counted(tmp_path):
    records = [record(f"{name}.jpg") for name in "abcd"]
    with pytest.raises(InputError, match=r"no record has a picture.*own_a\.png"):
        scored(Scripted(DOG), records, tmp_path)
    BLANK.save(tmp_path / "own_a.PNG")
    BLANK.save(tmp_path / "own_b.jpg.webp")
    (tmp_path / "own_c.png").write_bytes((tmp_path / "own_a.PNG").read_bytes()[:90])
    result = scored(Scripted(DOG), records, tmp_path)
    reasons = result.items[result.items["passed"].isna()].groupby("reason").size().to_dict()
    assert reasons == {"the picture is missing": 5, "the picture is unreadable": 5}
    assert result.scores()[["score", "if_unscorable_fail"]].values.tolist() == [[1, 0.5]] * 5
    BLANK.save(tmp_path / "own_a.jpg")
    with pytest.raises(InputError, match="Keep one"):
        scored(Scripted(DOG), records, tmp_path)


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    BLANK.save(tmp_path / "turned.jpg", exif=exif)
    assert pictures.opened(tmp_path / "turned.jpg").size == (100, 200)
    assert pictures.opened(Image.new("RGBA", (2, 2))).getpixel((0, 0)) == (255,) * 3
    assert pictures.opened(Image.new("I;16", (2, 2), 257 * 99)).getpixel((0, 0)) == (99,) * 3


def test_a_stopped_run_resumes_and_only_what_changed_is_asked_again(tmp_path):
    class Stops(Scripted):
        def ask(self, image, questions, max_tokens):
            if len(self.asked) >= 3:
                raise KeyboardInterrupt
            return super().ask(image, questions, max_tokens)

    cache = tmp_path / "replies.sqlite"
    with pytest.raises(KeyboardInterrupt):
        scored(Stops(DOG), cache=cache)
    resumed = scored(model := Scripted(DOG), cache=cache)
    assert resumed.reused == 4  # The detector's box, and three answers.
    assert len(model.asked) == 1 and resumed.items.equals(scored(Scripted(DOG)).items)
    scored(model, images={"own_a.jpg": BLANK.point(lambda level: 0)}, cache=cache)
    assert len(model.asked) == 1 + 4
    model.name = "another"
    scored(model, cache=cache)
    assert len(model.asked) == 1 + 4 + 4
    with pytest.raises(InputError, match="matcher needs a `name`"):
        scored(model, cache=cache, matcher=LikesWide())


def test_another_file_is_not_taken_for_a_cache(tmp_path):
    (tmp_path / "notes.txt").write_text("Some notes of my own.\n" * 9)
    with closing(sqlite3.connect(tmp_path / "mine.db")) as other:
        other.execute("CREATE TABLE mine (x)")
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(InputError, match=path.name):
            scored(Scripted(), cache=path)
        assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Scripted({"dog": (0.1, 0.1, 0.5, 0.5)}), "in pixels"),
        (Scripted(DOG, {"brown": True}), "with text"),
        (Scripted, "an object with the method `detect`"),
    ],
)
def test_a_model_that_breaks_its_protocol_is_named(model, message):
    with pytest.raises(InputError, match=message):
        scored(model)


def test_scores_by_length_show_a_planted_fall():
    light = [[{"scene_attribute": "light", "content": "dim" if n > 3 else "lit"}] for n in range(6)]
    records = [record(str(n), polished_prompt="w1 " * (n + 1), scene_attributes=light[n]) for n in range(6)]
    result = scored(Scripted({}, {"dim": "No"}), records, {each.key: BLANK for each in records})
    for bins, expected in ((2, [[1, 3, 1], [4, 6, 1 / 3]]), ([5], [[1, 4, 1], [5, 6, 0]])):
        table = result.by_length(tokenizer=tiny_models.tokenizer(), bins=bins).query("dimension == 'scene'")
        assert table[["min_tokens", "max_tokens", "score"]].values.tolist() == expected


def test_the_audit_counts_special_tokens_and_whole_mentions():
    tokenizer = tiny_models.tokenizer(bos=True)  # The light's sentence ends with the ninth word or stop.
    for window, light in ((9, 0), (10, 1)):
        table = dm.audit([record()] * 2, tokenizer=tokenizer, window=window).set_index("kind")
        assert table.loc["tokens", ["total", "fits"]].tolist() == [17, window - 1]
        assert table["fits"][["prompts", "animal", "light", "relation"]].tolist() == [0, 1, light, 0]
        assert table["placed"][["location", "relation"]].tolist() == [0, 1]


def test_intervals_match_clopper_and_pearson_for_lone_items_and_ignore_copies():
    for passes in (0, 7, 20):
        passed, images = pd.Series(np.arange(20) < passes), pd.Series(range(20))
        exact = stats.binomtest(passes, 20).proportion_ci()
        for copies in (1, 30):
            found = rates.rate(passed.repeat(copies), images.repeat(copies))
            assert found[1:] == pytest.approx(exact, abs=0.025 if passes == 7 else 1e-4)


def test_intervals_cover_when_a_pictures_items_go_together():
    rng, images = np.random.default_rng(0), pd.Series(np.repeat(range(10), 30))
    samples = [pd.Series(rng.random(300) < rng.beta(1.4, 0.6, 10).repeat(30)) for _ in range(100)]
    assert sum(low < 0.7 < high for _, low, high in (rates.rate(each, images) for each in samples)) >= 90
    naive = [stats.norm.interval(0.95, each.mean(), each.sem()) for each in samples]
    assert sum(low < 0.7 < high for low, high in naive) < 60


def test_a_difference_is_paired_by_picture():
    rank = np.tile(range(10), 12) - np.repeat(np.arange(12) % 9, 10)
    first, second = (pd.DataFrame({"image": np.repeat(range(12), 10), "passed": rank <= n}) for n in (1, 0))
    assert rates.gap(first, second)[:4] == pytest.approx((0.1, 0.1, 0.1, 12))
    assert more_passes("", first, second).verdict == "holds"
    assert more_passes("", first, first).verdict == "inconclusive"
    few = more_passes("", first[:90], second[:90])
    assert (few.verdict, few.measured) == ("inconclusive", "+10% (too few pictures for an interval: 9)")


def test_rendered_shapes_lie_in_their_regions():
    for scene in scenes.random_scenes(40, 4, 0):
        assert [dm.region_of(s.box, size=scenes.SIZE) for s in scene.shapes] == [
            s.region for s in scene.shapes
        ]


def test_no_planted_statement_can_be_judged_from_its_words():
    rng, rows = np.random.default_rng(0), []
    for scene in scenes.random_scenes(300, 2, 0):
        stated, truths = (
            {i for each in scenes.prompts_for(scene, rng) for i in items_of(each)},
            scene.truths(),
        )
        rows += [(*item, item in truths) for item in stated]
    table = pd.DataFrame(rows, columns=["kind", "character", "text", "truth"])
    for _, own in table.groupby("kind"):
        counts = pd.crosstab([own["character"], own["text"]], own["truth"])
        assert stats.chi2_contingency(counts).pvalue > 0.001


def test_a_perfect_evaluator_finds_every_planted_error_and_a_blind_judge_is_at_chance():
    oracle = Oracle()
    table = dm.validate(detector=oracle, judge=oracle, rules=dm.Rules(boxes="official"), scenes=4).evaluator()
    assert table["dimension"].tolist() == ["presence", "attributes", "location", "scene", "relations", "all"]
    assert (table[["sensitivity", "specificity"]] == 1).all(axis=None) and not table["unscorable"].any()
    assert len(oracle.calls) == 4 * 5  # The boxes, then four views.
    blind = dm.validate(detector=oracle, judge=Scripted(), rules=dm.Rules(location="judge"), scenes=1).judge()
    assert blind[["sensitivity", "specificity"]].values.tolist() == [[1, 0]] * 5


def test_the_judge_is_not_blamed_for_the_detectors_wrong_boxes():
    model = Scripted(dict.fromkeys(scenes.CORNERS, (0, 0, 9, 9)))
    found = dm.validate(detector=model, judge=model, scenes=1)
    assert found.judge()["dimension"].tolist() == ["scene", "relations", "all"]
    assert found.evaluator()["specificity"][0] == 0


def test_construction_recovers_a_scene_and_its_records_score_full_marks(tmp_path):
    (scene,), (pair,) = scenes.random_scenes(1, 4, 0), scenes.random_scenes(1, 2, 0)
    oracle, sources = Oracle(), [("a.png", scene.picture(), scene.caption), ("b.png", pair.picture(), "Two.")]
    built = dm.construct(sources, detector=oracle, judge=oracle)
    dm.write_records(built.records, tmp_path / "built.json")
    assert built.reused == 0
    (made,) = dm.read_records(tmp_path / "built.json")
    found, true = ({i for i in each if i.kind != "relation"} for each in (items_of(made), scene.truths()))
    assert found == true and made.polished_prompt.startswith(scene.caption)
    assert sum(call[0].startswith("Description:") for call in oracle.calls) == 3
    assert built.log["reply"].iloc[-1] == "it has too few characters"
    assert scored(oracle, [made], {made.key: scene.picture()}).items["passed"].all()


def test_construction_drops_what_it_cannot_confirm():
    script = {
        "List the main": "dog, cat, ball, tree",
        "following: ball": "No",
        "visible attributes": "brown, wet",
        "Is the cat an": "Maybe a pet",
        "one word": "Animal",
        'attribute: wet." mentioned': "No",
        'cat is in the upper right part of the image." mentioned': "Hmm",
        "Rewrite": "A long prompt.",
    }
    model = Scripted(DOG | {"cat": (150, 0, 200, 30), "ball": (0, 0, 9, 9)}, script)
    built = dm.construct([("a", BLANK, "Pets.")], detector=model, judge=model)
    about_characters = [item.text for item in items_of(built.records[0]) if item.character]
    assert about_characters == ["dog", "brown", "The lower left part of the image"]
    assert built.log.query("outcome == 'unreadable'")["step"].tolist() == ["class", "check"]
    assert not dm.construct([("a", BLANK, "Pets.")], detector=model, judge=model, matcher=LikesWide()).records
    model.replies = {"mentioned": "No"} | script
    assert not dm.construct([("a", BLANK, "Pets.")], detector=model, judge=model).records
    for sources, message in (([("a", BLANK, "A.")] * 2, "twice"), ([("a", "none.png", "A.")], "cannot read")):
        with pytest.raises(InputError, match=message):
            dm.construct(sources, detector=model, judge=model)
