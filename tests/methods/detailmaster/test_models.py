"""DetailMaster with tiny real models: the judge, detector, matcher and generator, and the study."""

import json
import shutil
from types import SimpleNamespace

import detailmaster_parts as parts
import huggingface_hub.constants
import numpy as np
import pytest
import torch
import transformers
from detailmaster_parts import record
from filelock import FileLock
from PIL import Image

import hwbed
from hwbed.core.errors import InputError
from hwbed.methods import detailmaster as dm
from hwbed.methods.detailmaster import default_judge, judges, pretrained, scenes

QUESTIONS = ["w3 w4", "w9 w8 w7 w20 w21 w22", "w30", "w5 <image> w6"]
VIEW = {"hardware": {"check": False, "gpus": ["h200-sxm"]}}
ONE_STEP = {"num_inference_steps": 1}


def noise(seed, width=84, height=56):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    names = ("smolvlm", "qwen", "owlvit", "blip", "stable_diffusion")
    return SimpleNamespace(**{name: getattr(parts, name)(tmp_path_factory.mktemp(name)) for name in names})


@pytest.mark.parametrize("family", ["smolvlm", "qwen"])
def test_a_picture_is_read_once_and_the_replies_are_those_of_generate(family, tiny, monkeypatch):
    judge, reads = dm.VisionJudge(getattr(tiny, family), device="cpu", batch_size=3), []
    body = judge._model.base_model
    (body.visual if family == "qwen" else body.vision_model).register_forward_hook(lambda *_: reads.append(1))
    images = [noise(0), noise(1, 112, 140)]
    shared = [judge.ask(image, QUESTIONS, 4) for image in images]
    assert judge.ask(images[0], QUESTIONS[::-1], 4) == shared[0][::-1] and len(reads) == 2
    monkeypatch.setattr(judges, "_SHARING", ())
    assert shared == [judge.ask(image, QUESTIONS, 4) for image in images]
    assert shared[0] != shared[1] and len(set(shared[0])) > 2
    assert len(judge.ask(noise(0, 400, 1), ["w1"], 1) + judge.ask(None, ["w1"], 1)) == 2


def test_the_detector_agrees_with_transformers_and_takes_long_names(tiny):
    image, names = noise(0), ["dog", "a" * 13, "a" * 13 + " bc"]
    detector = dm.OwlDetector(tiny.owlvit, threshold=0, device="cpu")
    boxes = detector.detect(image, names)
    assert [detector.cuts(name) for name in names] == [False, False, True] and boxes[2] == pytest.approx(
        boxes[1]
    )
    processor = transformers.AutoProcessor.from_pretrained(tiny.owlvit)
    with torch.no_grad():
        output = detector._model(**processor(text=[["a dog"]], images=image, return_tensors="pt"))
    (theirs,) = processor.post_process_grounded_object_detection(output, threshold=0, target_sizes=[(56, 84)])
    assert boxes[0] == pytest.approx(theirs["boxes"][theirs["scores"].argmax()].tolist(), abs=1e-3)
    detector._threshold = float(theirs["scores"].max()) + 1e-4
    assert detector.detect(image, ["dog"]) == [None]
    attributes = [{"main_character": names[2], "characteristics_list": [], "cls": "object"}]
    records = [record(character_attributes=attributes)]
    items = dm.evaluate(records, {"own_a.jpg": image}, detector=detector, judge=parts.Scripted()).items
    assert items.loc[items["name_cut"], "character"].tolist() == [names[2]]


def test_the_matcher_gives_a_cosine_for_each_name(tiny):
    matcher = dm.BlipMatcher(tiny.blip, device="cpu")
    both = matcher.match(noise(0), ["w1 w2 w3", "w4"])
    assert both[1:] == pytest.approx(matcher.match(noise(0), ["w4"]), abs=1e-5)
    assert both[0] != both[1] and max(map(abs, both)) < 1


def test_a_wrong_model_is_refused(tiny, tmp_path):
    for kind, source, message in (
        (dm.VisionJudge, tiny.owlvit, "The judge is a vision-language model"),
        (dm.OwlDetector, tiny.smolvlm, "of type idefics3"),
        (dm.OwlDetector, tmp_path, "cannot load"),
    ):
        with pytest.raises(InputError, match=message):
            kind(source)


def test_a_judge_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    """The folder has only the default judge's config, whose 8.29 billion weights take 33.2 GB."""
    default_judge.outline()[0].save_pretrained(tmp_path)
    monkeypatch.setattr(pretrained, "machine_bytes", lambda: 32e9)
    with pytest.raises(InputError, match=r"at least 33\.2 GB.*Use a GPU, dtype bfloat16"):
        dm.VisionJudge(tmp_path, device="cpu")


def test_a_models_name_follows_every_file_and_the_hubs_revision(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repo := tmp_path / "models--own--owl" / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        folder = shutil.copytree(tiny.owlvit, repo.parent / "snapshots" / commit)
        (repo / "main").write_text(commit)
        assert commit in dm.OwlDetector("own/owl", device="cpu").name
    names = [pretrained.identity(folder)]
    for text in ("one", "another"):
        (folder / "chat_template.jinja").write_text(text)
        names += [pretrained.identity(folder), pretrained.identity(folder)]
    assert len(set(names)) == 3


def test_generators_are_not_mixed_and_a_users_manifest_is_left_alone(tmp_path):
    def pipeline(prompt, generator):
        return SimpleNamespace(images=[noise(0)])

    with pytest.raises(InputError, match="Give `name`"):
        dm.generate([record()], pipeline, tmp_path)
    (manifest := tmp_path / "generation.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not a manifest"):
        dm.generate([record()], pipeline, tmp_path, name="first")
    assert manifest.read_text() == '{"mine": 1}'
    manifest.unlink()
    dm.generate([record()], pipeline, tmp_path, name="first")
    with pytest.raises(InputError, match="made with pipeline first"):
        dm.generate([record("b.jpg")], pipeline, tmp_path, name="second")


def test_generation_resumes_and_overwrites_nothing(tiny, tmp_path):
    records = [record("a.jpg"), record("b.jpg"), record("a.jpg")]

    def generate(records, folder="one", **changes):
        options = {"options": ONE_STEP, "device": "cpu"} | changes
        return dm.generate(records, tiny.stable_diffusion, tmp_path / folder, **options)["status"].tolist()

    assert generate(records[1:2]) == ["made"] and generate(records) == ["made", "kept"]
    generate(records, "two")
    one, two = ({f.name: f.read_bytes() for f in (tmp_path / each).glob("*.png")} for each in ("one", "two"))
    assert one == two and one["own_a.png"] != one["own_b.png"]
    (tmp_path / "two/generation.json").unlink()
    other = record("a.jpg", polished_prompt="A cat.")
    for arguments, changes, message in (
        ([records], {"seed": 1}, "made with seed 0"),
        ([records], {"dtype": "bfloat16"}, "made with dtype float32"),
        ([records], {"device": "cuda:99"}, "not available"),
        ([records], {"options": {}}, "made with options"),
        ([[other]], {}, "another prompt for own_a"),
        ([[other, *records], "new"], {}, "two prompts"),
        ([records, "two"], {}, "not generated here"),
        ([records, "new"], {"options": {"max_sequence_length": 512}}, "no option 'max_sequence_length'"),
    ):
        with pytest.raises(InputError, match=message):
            generate(*arguments, **changes)
    with FileLock(tmp_path / "one/.generation.lock"), pytest.raises(InputError, match="another run"):
        generate(records)
    assert one == {file.name: file.read_bytes() for file in (tmp_path / "one").glob("*.png")}


def test_a_safety_checkers_black_picture_is_not_kept(tmp_path):
    def pipeline(prompt, generator):
        return SimpleNamespace(images=[noise(0)], nsfw_content_detected=[True])

    assert dm.generate([record()], pipeline, tmp_path, name="mine")["status"].tolist() == ["withheld"]
    assert not list(tmp_path.glob("*.png"))


@pytest.fixture
def own(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("from detailmaster_parts import Oracle\noracle = Oracle()\n")
    return VIEW | {"detector": "mine.py:oracle", "judge": "mine.py:oracle", "tokenizer": str(tiny.owlvit)}


def test_validation_and_construction_with_oracles(own):
    sizes = {"validation": {"scenes": 1, "compared_scenes": 1}, "repeats": 2, "expected": {"records": 41}}
    sizes["parts"] = ["audit", "validation", "construction"]
    results = hwbed.run("detailmaster", overrides=own | sizes, device="cpu")
    assert (
        not results.failures
        and "sensitivity is 100% (16% to 100%) and its specificity 100%" in results.conclusion
    )
    assert (
        "could not score 0.0%" in results.conclusion
        and "has 12 of its 12 attributes and locations" in results.conclusion
    )
    assert results.claims.query("kind == 'check'")["verdict"].tolist() == ["holds"] * 4 + ["fails"]
    (built,) = (content for name, content in results.files.items() if name.endswith("benchmark.json"))
    assert len(json.loads(built)[0]["character_attributes"]) == 4


def test_the_full_scenario(own, tiny, tmp_path, run_on_cuda):
    dm.write_records([record("a.jpg"), record("b.jpg", polished_prompt="A dog.")], "two.json")
    noise(0).save("dog.png")
    (tmp_path / "captions.csv").write_text("Image;Caption\ndog.png;A dog, running.\n")
    overrides = {
        "detector": str(tiny.owlvit),
        "judge": str(tiny.smolvlm),
        "matcher": str(tiny.blip),
        "benchmark": "two.json",
        "images": [{"folder": "made", "pipeline": str(tiny.stable_diffusion), "options": ONE_STEP}],
        "rules.boxes": "detector",
        "validation": {"scenes": 1, "compared_scenes": 0},
        "construction": {"captions": "captions.csv", "max_tokens": 2},
    }
    results = run_on_cuda("detailmaster-full", overrides=own | overrides)
    assert results.ok and len(list(tmp_path.glob("made/*.png"))) == 2
    assert results.overview["scores"].set_index("kind").at["light", "unscorable"] == 1  # Its words are noise.
    assert any("neither yes nor no" in text for text in results.warnings)
    assert len(results.overview["hardware_view"]) == 4


def test_the_default_judge_is_priced_with_nothing_downloaded(tiny, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setitem(default_judge._TEXT, "num_hidden_layers", 1)
    monkeypatch.setitem(default_judge._VISION, "depth", 1)
    models = {"detector": str(tiny.owlvit), "parts": ["validation"]}
    results = hwbed.run("detailmaster", overrides=models | {"hardware": {"only": True, "gpus": ["l40s"]}})
    assert results.ok, "".join(results.record["tracebacks"])
    assert results.overview["payoff"]["break_even_gain_percent"][0] > 100  # It also writes each box.


def test_two_folders_are_compared_and_missing_pictures_reported(own, tmp_path):
    made, images = scenes.random_scenes(11, 2, 0), ["worse", "better"]
    looks = [[{"scene_attribute": "light", "content": scenes.LOOKS["light"][0]}]] * 11
    bare = {"character_attributes": [], "character_locations": []}
    dm.write_records(
        [record(s.name, scene_attributes=look, **bare) for s, look in zip(made, looks, strict=True)], "b.json"
    )
    for folder, colour, count in zip(images, ("black", "white"), (11, 10), strict=True):
        (tmp_path / folder).mkdir()
        for scene in made[:count]:
            Image.new("RGB", (16, 16), colour).save(tmp_path / folder / f"own_{scene.name}.png")
    overrides = own | {"benchmark": "b.json", "images": images, "parts": ["evaluation"]}
    results = hwbed.run("detailmaster", overrides=overrides, device="cpu")
    last = results.claims.iloc[-1]
    assert last[["statement", "verdict"]].tolist() == ["Scene: better scores higher than worse", "holds"]
    assert "10 pictures" in last["measured"] and "9.1% of its items could not be scored" in results.conclusion
    assert (tmp_path / "detailmaster-replies.sqlite").exists()
    headline = results.claims.set_index("role").loc["headline"]  # Its pictures are all alike.
    assert headline["verdict"] == "inconclusive" and "control was not detected" in headline["measured"]


@pytest.mark.parametrize("edited", ["mine.py", "beside_mine.py"])
def test_an_edited_judge_is_asked_afresh_and_reuse_and_bias_are_reported(own, tmp_path, edited):
    (tmp_path / "mine.py").write_text("from beside_mine import oracle\n")
    dm.write_records([record()], "b.json")
    noise(0).save("own_a.png")
    changes = {"benchmark": "b.json", "images": ".", "parts": ["evaluation"], "rules.boxes": "official"}

    def run(answer):
        model = f"Scripted({{'dog': (0, 0, 30, 30)}}, {{'': '{answer}'}})"
        (tmp_path / edited).write_text(f"from detailmaster_parts import Scripted\noracle = {model}\n")
        results = hwbed.run("detailmaster", overrides=own | changes, device="cpu")
        assert results.ok, results.failures
        said = " ".join(results.warnings)
        assert "biased down" in said
        light = results.overview["scores"].set_index("kind").at["light", "score"]
        return light, "3 replies were reused" in said

    assert [run(answer) for answer in ("Yes", "Yes", "No")] == [(1, False), (1, True), (0, False)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": "."}, "images.0: no record has a picture"),
        ({"parts": ["evaluation"]}, "needs a folder of pictures"),
        ({"images": ".", "parts": ["audit"]}, "no evaluation"),
        ({"images": {"folder": "new", "pipeline": "."}}, "cannot load the pipeline"),
        ({"judge": "mine.py:Oracle"}, "an object with the method `ask`"),
        ({"construction": "captions.csv"}, "line 2: image is 'gone.png'"),
    ],
)
def test_bad_settings_are_refused_before_any_work(own, tmp_path, changes, message):
    (tmp_path / "captions.csv").write_text("image,caption\ngone.png,A dog.\n")
    with pytest.raises(InputError, match=message):
        hwbed.run("detailmaster", overrides=own | changes, device="cpu")
