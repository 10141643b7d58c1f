"""The `antic` study: its baselines, both shipped scenarios at a tiny size, and a user's files."""

import numpy as np
import pandas as pd
import pytest
from antic_parts import TINY as CODEC, hdf5, wave

import hwbed
from hwbed.methods import antic
from hwbed.methods.antic.study import baselines, claims, codecs
from hwbed.methods.antic.study.settings import Antic, Arm
from hwbed.methods.antic.target import Target

TINY = {"repeats": 1, "hardware": {"check": False, "gpus": ["h200-sxm"]}, "bounds": [0.1, 10]}
TINY |= {f"codec.{name}": value for name, value in CODEC.items()}
BINARY = {"binary": {"size": 16, "frames": 3, "other_sizes": [13]}}
FLOW = {"flow.size": 16, "flow.frames": 4, "flow.spin_up": 0.01, "flow.interval": 0.005}
SELECTORS = {"selectors": {"frames": 8, "burst_size": 13}, "surge.history": 2}


@pytest.fixture
def series(tmp_path):
    np.save(tmp_path / "a.npy", np.array([wave(t / 20, (24, 32)) for t in range(19)], np.float32))
    return antic.Series(tmp_path / "a.npy")


def test_skipped_frames_count_in_a_selections_error(tmp_path):
    np.save(tmp_path / "a.npy", np.array([1.0, 4, 5])[:, None, None] * np.ones((2, 3)))
    found = baselines.exact(antic.Series(tmp_path / "a.npy", times=[0, 1, 4]), [0, 2])
    expected = {"kept": 2, "bytes": 2 * 48 + 3 * 8, "ratio": 1.2, "relative_l2": 0.5 / 3, "max_error": 0.4}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("codec", baselines.CODECS)
def test_a_rival_keeps_its_bound_and_is_matched_to_an_error(codec, series):
    rival = baselines.Baseline(codec, series, range(0, 19, 2))
    assert 0 < rival.at(0.1)["max_error"] < 0.1 * wave(0).std() / 1.49 + 0.002 and rival.keeps_bounds
    found = rival.matched(0.02)
    assert 0.018 < found["relative_l2"] <= 0.02
    assert rival.matched(1e-5) is None  # The skipped frames alone miss by more.


def test_sz3_gains_from_blocks_of_frames(series):
    alone, blocks = (
        baselines.Baseline(name, series, range(19)).at(0.01) for name in ("SZ3", "SZ3 in blocks")
    )
    assert blocks["bytes"] < alone["bytes"] / 2


@pytest.mark.parametrize("shape", [(24, 32), (8, 8, 12)])
def test_zfp_gains_from_blocks_of_frames_in_2d_and_3d_with_channels(shape, tmp_path):
    np.save(tmp_path / "a.npy", [np.stack([wave(t / 20, shape), wave(-t / 20, shape)], -1) for t in range(9)])
    series = antic.Series(tmp_path / "a.npy", channels=True)
    alone, blocks = (baselines.Baseline(name, series, range(9)) for name in ("ZFP", "ZFP in blocks"))
    assert blocks.at(0.1)["bytes"] < 0.8 * alone.at(0.1)["bytes"] and blocks.keeps_bounds


def matched_table(sizes, arm=Arm()):  # noqa: B008
    rows = [(arm.name, r, codec, n + r) for r in range(3) for codec, n in sizes.items()]
    return pd.DataFrame(rows, columns=["arm", "repeat", "codec", "bytes"])


@pytest.mark.parametrize(
    ("sizes", "verdicts"),
    [
        ({}, ["holds", "holds"]),
        ({"ANTIC": 900}, ["fails", "holds"]),  # A tenth is too little to matter.
        ({"SZ3 in blocks": 400}, ["fails", "holds"]),  # SZ3 is judged at its best.
        ({"ZFP in blocks": 900}, ["inconclusive", "fails"]),
    ],
)
def test_the_headline_follows_the_bytes_and_needs_its_control(sizes, verdicts):
    usual = {"ANTIC": 500, "SZ3": 1000, "SZ3 in blocks": 1200, "ZFP": 4000}
    judged = list(claims.of_sizes(matched_table(usual | sizes), [Arm()]))
    assert [(each.role, each.verdict) for each in judged] == [
        ("headline", verdicts[0]),
        ("control", verdicts[1]),
    ]


def test_claims_have_the_right_sign():
    arms = [Arm(), Arm(update="low-rank"), Arm(update="adapter")]
    errors = zip(arms, (1, 1.1, 1.05), strict=True)
    matched = pd.concat(matched_table({"ANTIC": 9}, arm).assign(relative_l2=error) for arm, error in errors)
    assert [each.verdict for each in claims.of_updates(matched, arms)] == ["holds", "fails"]
    for cold, verdict in ((1.9, "fails"), (2.1, "holds")):
        starts = pd.DataFrame({"repeat": [0, 1, 2] * 2, "start": ["cold"] * 3 + ["warm"] * 3})
        assert claims.of_starts(starts.assign(error=[cold] * 3 + [1] * 3)).verdict == verdict
    chosen = {"flow": ["burst"] * 3, "selector": "surge", "relative_l2": 2, "even_relative_l2": 1}
    assert [each.verdict for each in claims.of_selections(pd.DataFrame(chosen))] == ["fails"]


def test_a_selector_that_keeps_what_even_spacing_keeps_has_not_failed():
    same = {"flow": ["yours"], "selector": "surge", "relative_l2": 0.0, "even_relative_l2": 0.0}
    assert [each.verdict for each in claims.of_selections(pd.DataFrame(same))] == ["inconclusive"]


@pytest.mark.parametrize("codec", ["SZ3", "SZ3 in blocks"])
def test_a_rival_takes_a_bound_in_the_datas_units(codec, tmp_path):
    np.save(tmp_path / "a.npy", [size * wave(0, (24, 32)) for size in (10, 100)])
    found = baselines.Baseline(codec, antic.Series(tmp_path / "a.npy"), [0, 1]).within(Target.of(None, 0.3))
    assert 0.25 < 150 * found["max_error"] <= 0.3001


def test_only_the_binary_has_its_own_network():
    assert (Antic().codec.width, Antic(codec={"steps": 9}).codec.width) == (24, 24)
    assert (Antic(flow={}).codec, Antic(codec={"width": 9}).codec.width) == (antic.Codec(), 9)


def test_the_quick_scenario(run_on_cuda):
    results = run_on_cuda("antic", overrides=TINY | BINARY)
    assert results.ok, results.failures
    assert [c.name for c in results.charts] == ["hardware_view", "rate_distortion", "frames", "grids"]
    assert (results.claims["kind"] == "check").sum() == 5
    assert results.claims.query("kind == 'claim'")["role"].tolist() == ["headline", "control", "detail"]
    assert "cannot tell" in str(results.card) and "is smaller than SZ3" in results.conclusion  # One seed.
    (_, unbounded), (_, bounded) = results.overview["codecs"].groupby("arm", sort=False)
    assert unbounded["codec"].tolist() == bounded["codec"].tolist() == ["ANTIC", *baselines.CODECS]
    assert unbounded["relative_l2"].max() == unbounded["relative_l2"].iloc[0]
    assert results.overview["grids"]["size"].tolist() == [13] * 3 + [16] * 3


def test_the_full_scenario_on_the_2d_flow_keeps_the_other_arm_when_one_fails(monkeypatch):
    def compress(series, path, codec, *arguments, **options):
        if codec.update == "full":
            raise RuntimeError("planted")
        antic.compress(series, path, codec, *arguments, **options)

    monkeypatch.setattr(codecs, "compress", compress)
    arms = ["full", {"update": "low-rank", "selector": "uniform", "max_error": 0.01}]
    overrides = TINY | FLOW | SELECTORS | {"flow.refine": 2, "arms": arms, "binary": None}
    results = hwbed.run("antic-full", overrides=overrides, device="cpu")
    assert not results.ok and any("'full, enstrophy' failed" in each for each in results.warnings)
    checks = results.claims.query("kind == 'check'")
    assert (
        checks.query("verdict != 'holds'")["statement"].tolist() == ["Every arm finished"]
        and len(checks) == 10
    )
    assert results.claims.query("role == 'headline'")["verdict"].tolist() == ["inconclusive"]
    assert results.overview["codecs"]["kept"].tolist() == [2, 4, 4, 4, 4]
    assert results.summary["raw_bytes"][0] == 4 * 32 * 32 * 4


def test_your_3d_hdf5_file_with_channels_comes_back_compressed(tmp_path):
    run = np.array([np.stack([t * wave(t / 9, (3, 4, 5)), np.zeros((3, 4, 5))], -1) for t in range(6)])
    source = hdf5(tmp_path / "mine.h5", field=run, other=run, time=np.arange(6) ** 2)
    overrides = TINY | {"data": {"file": str(source), "dataset": "field"}, "arms": ["adapter"]}
    results = hwbed.run("antic", overrides=overrides, device="cpu", out=tmp_path / "out")
    assert results.ok, results.failures
    assert any("misses a kept frame" in each for each in results.warnings)
    (file,) = (tmp_path / "out").rglob("*.antic")
    row = results.overview["codecs"].iloc[0]
    assert row["ratio"] == pytest.approx(run.nbytes / file.stat().st_size)
    assert row["relative_l2"] == pytest.approx(
        antic.compare(antic.Series(source, "field"), file)["relative_l2"].mean()
    )
    assert antic.Reader(file).times.tolist() == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize(
    ("run", "overrides", "message"),
    [
        ([wave(0), wave(1) * np.nan], {}, "frame 1: .*NaN"),
        ([wave(0)], {}, "two or more snapshots"),
        (np.ones((3, 9, 9)), {}, "not constant"),
        (np.ones((3, 9, 9, 2)), {}, "Set `channels`"),
        ([wave(0), wave(1)], {"parts": ["codecs", "warm"]}, "needs the frames 0 and 2"),
        ([wave(0), wave(1)], {"surge.channel": 1}, "watches channel 1"),
        ([wave(0), wave(1)], {"flow.size": 64}, "replaces the shipped cases"),
        ([wave(0), wave(1)], {"parts": ["grids"]}, "resizes `binary`"),
        ([wave(0), wave(1)], {"codec.rank": 2}, "each of `arms` sets it"),
    ],
)
def test_bad_input_is_refused_before_any_work(run, overrides, message, tmp_path):
    np.save(tmp_path / "a.npy", run)
    overrides = TINY | {"data": str(tmp_path / "a.npy")} | overrides
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("antic", overrides=overrides, progress=lambda *_: pytest.fail("ran"))
