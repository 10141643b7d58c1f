"""The grounding model from points to answers, its file, and the `tft-dsg` study at a tiny size."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hwbed
from hwbed.core.errors import InputError
from hwbed.core.io.files import ROOT_VARIABLE
from hwbed.methods import tft_dsg
from hwbed.methods.shared.torch_setup import initialised_from
from hwbed.methods.tft_dsg import generated, muon, phrasing
from hwbed.methods.tft_dsg.study import cells, claims
from hwbed.methods.tft_dsg.study.settings import ARMS, FEATURES


@pytest.fixture(scope="module")
def minilm():
    try:
        return tft_dsg.TextEncoder(device="cpu")
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def tiny_text(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("bert"), sorted(set(re.findall(r"\w+", str(phrasing.TRAINING))))
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(vocabulary), max_position_embeddings=40, **sizes)
    with initialised_from(0):
        transformers.BertForMaskedLM(config).save_pretrained(folder)  # It has no pooler, like RoBERTa.
    return str(folder)


@pytest.fixture(scope="module")
def corpus():
    """Each piece that is alone of its class, in training's frames, and in a new one for the test."""
    scans = {name: scan for name, scan, _ in generated.scenes(36, 0, 2000, 1, np.random.default_rng(0))}

    def about(names, frame):
        return [
            tft_dsg.Reference(name, own, frame.format(label))
            for name in names
            for own, label in list(scans[name].labels.items())[:9]
            if list(scans[name].labels.values()).count(label) == 1
        ]

    train = [each for frame in phrasing.TRAINING.frames for each in about([*scans][:28], frame)]
    return scans, train, about([*scans][28:], "select the {}")


@pytest.fixture(scope="module")
def model(minilm, corpus):
    trained = tft_dsg.Grounder(minilm)
    trained.pretrain(dict([*corpus[0].items()][:28]), steps=100)
    trained.fit(*corpus[:2], steps=70, batch_size=16, learning_rate=0.015)
    return trained


def test_it_beats_a_text_blind_model_on_new_scenes_and_words(model, corpus):
    scans, train, test = corpus
    blind = tft_dsg.Grounder(model.text_encoder, blind=True)
    blind._take_encoder(model)
    blind.fit(scans, train, steps=70, batch_size=16, learning_rate=0.015)
    seeing, unseeing = ((each.evaluate(scans, test)["box_iou"] >= 0.5).mean() for each in (model, blind))
    assert seeing > 0.7 > 0.4 > unseeing
    assert len({blind.ground(scans[test[0].scene_id], each.text).probability for each in test[:3]}) == 1
    assert all(map(torch.equal, *(each._network.encoder.parameters() for each in (model, blind))))


def test_an_arm_goes_on_from_the_shared_start_with_its_whitening(model, corpus):
    scans, train, test = corpus
    arm = tft_dsg.Grounder(model.text_encoder, seed=1)
    arm._take_weights(model)
    arm.fit(scans, train[:9], steps=1, learning_rate=1e-9)
    assert arm.evaluate(scans, test).equals(model.evaluate(scans, test))


def test_scores_are_those_of_answers_from_bare_points(model, corpus):
    scans, _, test = corpus
    for row in model.evaluate(scans, test)[:6].itertuples():
        scan = scans[row.scene_id]
        found = model.ground(tft_dsg.Scan(scan.points + 100, scan.colours), row.text)
        true = np.isin(np.arange(len(scan.points)), scan.objects[row.object_id])
        assert row.mask_iou == pytest.approx((true & found.mask).sum() / (true | found.mask).sum())
        box = [scan.points[true].min(0), scan.points[true].max(0)]
        assert row.box_iou == pytest.approx(tft_dsg.box_iou(found.box - 100, box))


def test_given_proposals_replace_the_grouping(model, corpus):
    scan = corpus[0]["scene0030_00"]
    masks = [scan.points[:, 0] < 0, scan.points[:, 0] >= 0]
    found = model.ground(tft_dsg.Scan(scan.points, scan.colours, proposals=masks), "the lamp")
    assert any(np.array_equal(found.mask, each) for each in masks)


def test_a_cloud_with_no_objects_has_no_probability_and_one_in_another_unit_is_refused(model, corpus):
    scan = corpus[0]["scene0030_00"]
    with pytest.warns(UserWarning, match="the whole cloud"):
        assert model.ground(tft_dsg.Scan(scan.points[:5], scan.colours[:5]), "the lamp").probability == 0
    with pytest.raises(InputError, match="takes at most 50"):
        model.ground(tft_dsg.Scan(50 * scan.points, scan.colours), "the lamp")


@pytest.mark.parametrize("unit", [0.1, 1000])
def test_table_tops_and_millimetres_are_brought_to_a_rooms_size(unit, tiny_text, corpus, tmp_path):
    scans = {
        name: tft_dsg.Scan(unit * scan.points, scan.colours, objects=scan.objects, labels=scan.labels)
        for name, scan in [*corpus[0].items()][:4]
    }
    references = [each for each in corpus[1] if each.scene_id in scans][:12]
    trained = tft_dsg.Grounder(tiny_text)
    trained.pretrain(scans, steps=1)
    trained.fit(scans, references, steps=1)
    answers = trained.evaluate(scans, references)
    assert (answers["best_box_iou"] >= 0.5).mean() > 0.8
    trained.save(tmp_path / "a.safetensors")
    assert tft_dsg.Grounder.load(tmp_path / "a.safetensors").evaluate(scans, references).equals(answers)


def test_a_version_1_file_keeps_its_lengths(model, corpus, tmp_path):
    model.save(path := tmp_path / "a.safetensors")
    header = {"format_version": 1, "text_encoder": "moved", "design": {}}
    save_file(load_file(path), tmp_path / "old", {"hwbed.tft_dsg": json.dumps(header)})
    old = tft_dsg.Grounder.load(tmp_path / "old", text_encoder=model.text_encoder)
    assert old.evaluate(corpus[0], corpus[2]).equals(model.evaluate(corpus[0], corpus[2]))


def test_references_may_come_from_a_generator(model, corpus):
    scans, _, test = corpus
    assert model.evaluate(scans, iter(test[:3])).equals(model.evaluate(scans, test[:3]))


def test_saving_replaces_only_a_safetensors_file(model, tmp_path):
    for name in ("notes.txt", "old.safetensors"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="exists"):
        model.save(tmp_path / "notes.txt")
    model.save(tmp_path / "old.safetensors")
    assert (tmp_path / "notes.txt").read_text() == "mine" and load_file(tmp_path / "old.safetensors")


def test_embeddings_are_those_of_transformers_and_are_cached(tiny_text):
    encoder, texts = tft_dsg.TextEncoder(tiny_text, device="cpu"), ["find the left", "the", "the right side"]
    inputs = transformers.AutoTokenizer.from_pretrained(tiny_text)(texts, padding=True, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(tiny_text)(**inputs).last_hidden_state
    for ours, theirs, mask in zip(encoder.embed(texts), states, inputs["attention_mask"], strict=True):
        torch.testing.assert_close(ours, theirs[mask.bool()])
    assert encoder.embed(["the"])[0] is encoder.embed(texts)[1]
    for text, message in (("the " * 50, "has 52 tokens"), (" ", "not empty")):
        with pytest.raises(InputError, match=message):
            encoder.embed([text])


def test_a_saved_model_answers_alike_and_bad_files_are_refused(model, corpus, tiny_text, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    scans, train, test = corpus
    loaded = tft_dsg.Grounder.load(path, text_encoder=model.text_encoder)
    before = model.ground(scans["scene0030_00"], "the lamp").probability

    def interrupt(done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loaded.fit(scans, train, progress=interrupt)
    assert loaded.ground(scans["scene0030_00"], "the lamp").probability == before
    assert loaded.evaluate(scans, test).equals(model.evaluate(scans, test))
    with pytest.raises(InputError, match="other embeddings"):
        tft_dsg.Grounder.load(path, text_encoder=tiny_text)
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["hwbed.tft_dsg"])
    for changes, message in (({"format_version": 3}, "Upgrade"), ({"design": {"layers": 2}}, "do not fit")):
        save_file(load_file(path), tmp_path / "other", {"hwbed.tft_dsg": json.dumps(header | changes)})
        with pytest.raises(InputError, match=message):
            tft_dsg.Grounder.load(tmp_path / "other", text_encoder=model.text_encoder)
    (tmp_path / "short").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        tft_dsg.Grounder.load(tmp_path / "short")


def test_misuse(tiny_text, corpus):
    scans, train, _ = corpus
    fresh = tft_dsg.Grounder(tiny_text)
    for call, message in (
        (lambda: fresh.ground(scans["scene0000_00"], "the lamp"), "untrained"),
        (lambda: fresh.fit(scans, []), "no references"),
        (lambda: fresh.fit(scans, "nr3d.csv"), "`read_references` returns"),
        (lambda: fresh.fit(list(scans.values()), train), "scans must map"),
        (lambda: tft_dsg.TextEncoder(tiny_text, device="cuda:99"), "not available"),
        (lambda: tft_dsg.Grounder(fresh.text_encoder, device="cuda:99"), "not available"),
        (lambda: fresh.fit({}, train), "no scan 'scene0000_00'"),
        (lambda: fresh.fit(scans, [replace(train[0], object_id=1)]), "Ids are strings"),
        (lambda: tft_dsg.Grounder(tiny_text, widht=8), "Did you mean 'width'"),
        (lambda: tft_dsg.Grounder("minilm"), "not a model's folder"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.fixture
def tiny(tiny_text):
    return {
        "repeats": 1,
        "text_encoder": tiny_text,
        "hardware": {"check": False, "gpus": ["h200-sxm"]},
        "network": {"width": 8, "heads": 2, "layers": 2, "points": 8},
        "training": {"shared_steps": 1, "steps": 2, "batch_size": 4, "pretraining_steps": 2},
    }


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    tft_dsg.write_scenes(folder, train=2, test=1, points=2000, sentences=3)
    return folder


ROOMS = {"generated": {"train": 2, "test": 1, "points": 2000, "sentences": 4}}


def test_the_scenario_with_every_arm(tiny, run_on_cuda):
    more = {"arms": list(ARMS), "relations": {"train": 100, "test": 100, "steps": 2}}
    results = run_on_cuda("tft-dsg", overrides=tiny | ROOMS | more)
    assert results.ok, results.failures
    weights = results.overview["arms"].set_index("arm")["trained_weights"]
    assert list(weights.index) == list(ARMS)
    assert list(results.overview["relations"]["features"]) == list(FEATURES)
    assert weights["full"] == weights["adapters"] > max(weights["late-fusion"], weights["no-dsg"])
    assert results.claims["statement"].str.startswith("The full model beats").sum() == 5
    headline = results.claims.set_index("role").loc["headline"]
    assert headline["measured"].startswith(results.overview["payoff"]["measured_gain"][0])


def test_the_control_trains_on_less_and_a_failed_arm_loses_no_other(tiny, monkeypatch):
    fit, budgets = cells.Grounder.fit, []

    def failing(model, scans, references, *, steps, **rest):
        budgets.append((len(references), steps))
        if len(budgets) == 3:
            raise RuntimeError("planted")
        return fit(model, scans, references, steps=steps, **rest)

    monkeypatch.setattr(cells.Grounder, "fit", failing)
    halved = {"training": tiny["training"] | {"control_share": 0.5}}
    results = hwbed.run("tft-dsg", overrides=tiny | ROOMS | halved, jobs=1)
    assert budgets == [(8, 1), (8, 2), (8, 2), (4, 1)]
    assert not results.ok and any("The arm baseline failed" in text for text in results.warnings)
    assert list(results.overview["arms"]["arm"]) == ["full", "less-training"]
    assert "headline" not in set(results.claims["role"])


@pytest.mark.parametrize(
    ("full", "control", "verdict"), [(83, 77, "holds"), (81, 77, "fails"), (83, 80, "inconclusive")]
)
def test_the_headline_needs_its_control_and_fails_below_the_gain_that_matters(full, control, verdict):
    noise = np.array([-0.2, 0, 0.2])
    scores = {"full": full + noise, "baseline": [80] * 3, "less-training": control + noise}
    runs = pd.DataFrame(scores).rename_axis("repeat").reset_index().melt("repeat", None, "arm", "acc_50")
    headline, _ = claims.of_grounding(runs, pd.Series(), 2)
    assert (headline.role, headline.verdict) == ("headline", verdict)


def test_muon_takes_the_steps_of_torchs():
    with initialised_from(0):
        starts = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 24), (6, 6))]
        gradients = [[torch.randn_like(each) for each in starts] for _ in range(3)]
    ours, theirs = ([each.clone().requires_grad_() for each in starts] for _ in range(2))
    batched = muon.Muon(ours)
    known = torch.optim.Muon(theirs, 0.1, muon.WEIGHT_DECAY, muon.MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for slopes in gradients:
        for weight, slope in zip(ours + theirs, slopes * 2, strict=True):
            weight.grad = slope.clone()
        batched.step(0.1)
        known.step()
    for start, own, other in zip(starts, ours, theirs, strict=True):
        assert (own - other).norm() < 0.05 * (other - start).norm()  # torch's works in bfloat16.


def test_the_scenario_on_a_users_files(tiny, written, tmp_path):
    data = {"scans": str(written / "scans"), "train": str(written / "sr3d.csv")}
    scenario = {"study": "tft-dsg", "parts": ["grounding"], "arms": ["full"], **tiny}
    results = hwbed.run(scenario | {"data": data | {"test_scenes": str(written / "scannetv2_val.txt")}})
    assert results.ok, results.failures
    (path := tmp_path / "model.safetensors").write_bytes(results.files["model.safetensors"])
    scans = {"scene0002_00": tft_dsg.read_scan(written / "scans/scene0002_00")}
    again = tft_dsg.Grounder.load(path).evaluate(
        scans, tft_dsg.read_references(written / "ScanRefer_val.json")
    )
    assert 100 * again["mask_iou"].mean() == pytest.approx(results.overview["arms"]["miou"][0])


def test_the_full_scenario_on_a_clusters_worker_names_the_clients_encoder(tiny, monkeypatch):
    encoder = Path(tiny["text_encoder"]).resolve()
    monkeypatch.setenv(ROOT_VARIABLE, str(encoder.parent))
    results = hwbed.run("tft-dsg-full", overrides=tiny | ROOMS | {"arms": ["full"]})
    assert results.ok and results.overview["ceilings"]["sentences"][0] == 4, results.failures
    assert f"/{encoder.name}".encode() in (saved := results.files["model.safetensors"])
    assert bytes(encoder) not in saved


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scene0002_00", "scene0001_01", "scene0001 is in both training and test"),
        ("scene0002_00", "scene0009_00", "scene0009_00_vh_clean_2.ply is missing"),
        ('"object_id": "', '"object_id": "7', "scene0002_00 has no object '7"),
        ('"description": "', '"description": "' + "the " * 50, "tokens, and"),
    ],
)
def test_bad_data_stops_the_scenario_at_once(tiny, written, tmp_path, old, new, message):
    (test := tmp_path / "val.json").write_text((written / "ScanRefer_val.json").read_text().replace(old, new))
    data = {
        "scans": str(written / "scans"),
        "train": str(written / "ScanRefer_train.json"),
        "test": str(test),
    }
    with pytest.raises(InputError, match=message):
        hwbed.run("tft-dsg", overrides=tiny | {"data": data})


def test_importing_the_study_is_light():
    heavy = "{'torch', 'matplotlib', 'transformers', 'trimesh'}"
    code = f"import sys, hwbed.methods.tft_dsg.study; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
