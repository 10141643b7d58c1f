"""The `mmfld` study: both shipped scenarios at a tiny size, and a user's functional and table."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.methods import mmfld
from hwbed.methods.mmfld.study import problems, summary
from hwbed.methods.mmfld.study.claims import of_network, of_scaling

VIEW = {"hardware": {"check": False, "gpus": ["h200-sxm"]}}
TINY = VIEW | {
    "repeats": 1,
    "simplex": {"particles": 200, "baseline_particles": 50, "steps": 4},
    "rate": {"particles": 500, "steps": 6, "step_size": 0.2},
    "scaling": {"particles": [4, 64], "step_sizes": [0.5, 1], "time": 4},
    "comparison.particles": 50,
    "comparison.matrices": 20,
    "comparison.steps": 4,
    "comparison.step_sizes": [0.1],
    "network": {"rows": 20, "neurons": 8, "steps": 4, "step_sizes": [0.3, 3]},
}
CODE = """
def barrier(x):
    return -x.log().sum(1).mean()

def many(x):
    return x.sum(1)

calls = iter(range(10))

def breaks(x):
    return x.sum() * (0 if next(calls) < 5 else float("nan"))
"""


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    def forget():
        for problem in (problems.ball, problems.box, problems.spectraplex):
            problem.cache_clear()

    monkeypatch.setattr(problems, "_DRAWS", 2000)
    forget()
    yield
    forget()


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)

    def overrides(name, **changes):
        plan = {"functional": f"{tmp_path}/mine.py:{name}", "domain": "simplex", "dimension": 2}
        plan |= {"temperature": 1, "particles": 500, "steps": 40, "step_size": 0.02}
        return VIEW | {"repeats": 1, "own": plan | changes}

    return overrides


def test_the_quick_scenario(run_on_cuda):
    results = run_on_cuda("mmfld", overrides=TINY | {"comparison.barriers": [0.05]})
    assert results.ok, results.failures
    assert {"simplex", "comparison", "scaling", "rate", "network"} < {chart.name for chart in results.charts}
    assert results.overview["simplex"]["scheme"].tolist() == ["stable", "euler", "projected", "exact"]
    assert len(results.overview["comparison"]) == 13
    roles = results.claims.query("role != 'detail'")
    assert (
        roles["role"].tolist() == ["headline", "control"]
        and roles["statement"].str.contains("β = 0.05").all()
    )
    assert results.headline.startswith("This run cannot tell")
    verdicts = results.claims.set_index("statement")["verdict"]
    assert verdicts["With the stable step, 200 particles reach the exact mean"] == "inconclusive"  # One seed


def test_the_full_scenario_bears_a_failing_arm(monkeypatch):
    def minimize(*arguments, scheme, **options):
        return 1 / 0 if scheme == "euler" else mmfld.minimize(*arguments, scheme=scheme, **options)

    monkeypatch.setattr("hwbed.methods.mmfld.study.runs.minimize", minimize)
    overrides = TINY | {"comparison.domains": ["simplex", "spectraplex"], "comparison.barriers": [0.0001]}
    results = hwbed.run("mmfld-full", overrides=overrides, device="cpu")
    assert len(results.failures) == 1 and "headline" in set(results.claims["role"])
    assert set(results.overview["comparison"]["scheme"]) == {"stable", "projected", "control"}
    assert "simplex, β = 0.0001" in set(results.overview["comparison"]["problem"])


def test_your_functional_runs_alone(own):
    results = hwbed.run("mmfld", overrides=own("barrier"), device="cpu")
    assert results.ok and "agree" in results.conclusion and "simplex" not in results.overview
    particles = results.tables["particles"]
    assert len(particles) == 500 and particles["x_1"].var() == pytest.approx(1 / 20, rel=0.15)  # Beta(2, 2)


def test_a_short_run_is_told_to_go_on(own):
    results = hwbed.run("mmfld", overrides=own("barrier", steps=4, step_size=0.001), device="cpu")
    assert "raise own.steps" in results.conclusion


def test_a_functional_that_turns_nan_fails_the_run_and_keeps_its_particles(own):
    overrides = own("breaks", domain="box", dimension=None, lower=[0], upper=[2])
    results = hwbed.run("mmfld", overrides=overrides, device="cpu")
    assert not results.ok and any("after 4 steps" in warning for warning in results.warnings)
    assert len(results.tables["particles"]) == 500


def test_your_table_runs_alone(tmp_path):
    size = np.arange(30) % 3 * 100 + np.arange(30)
    pd.DataFrame({"size": size, "kind": list("abc") * 10}).to_csv(tmp_path / "mine.csv", index=False)
    network = {"data": tmp_path / "mine.csv", "label": "kind", "neurons": 32, "steps": 15, "step_sizes": [1]}
    results = hwbed.run("mmfld", overrides=VIEW | {"repeats": 2, "network": network}, device="cpu")
    assert results.ok and results.conclusion.startswith(f"On {tmp_path}")
    assert results.overview["network"]["held_out_accuracy"].max() == 1
    assert results.claims.query("role != 'detail'")["role"].tolist() == ["headline", "control"]


def test_each_scheme_is_judged_at_its_own_best_step():
    losses = {("projected", 0.1): 0.2, ("projected", 1): 0.9, ("euler", 0.1): 0.8, ("euler", 1): 0.3}
    rows = [(*arm, repeat, loss + repeat / 100) for arm, loss in losses.items() for repeat in range(3)]
    runs = pd.DataFrame(rows, columns=["scheme", "step_size", "repeat", "mean_loss"])
    (claim,) = of_network(summary._best(runs, "mean_loss", "scheme"), decides=False)
    assert claim.verdict == "fails" and claim.measured.startswith("-47.6%")


def test_a_bias_flattens_the_error_but_not_the_variance():
    rows = [(0.1, n, r, (1 + r) / n, (1 + r) / n + 0.1, 0.3) for n in (10, 100, 1000) for r in range(3)]
    columns = ["step_size", "particles", "repeat", "variance", "squared_error", "bias"]
    claims = of_scaling(pd.DataFrame(rows, columns=columns))
    assert [each.verdict for each in claims] == ["fails", "holds"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("many", {}, "own.functional.*one number"),
        ("barier", {}, "Did you mean 'barrier'"),
        ("barrier", {"domain": "ball"}, "functional is nan"),
        ("barrier", {"domain": "box"}, "needs `lower`"),
        ("barrier", {"radius": 2}, "does not take it"),
        ("barrier", {"dimension": 1}, "at least 2"),
    ],
)
def test_a_bad_functional_is_refused_before_any_work(name, changes, message, own):
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("mmfld", overrides=own(name, **changes), progress=lambda *_: pytest.fail("ran"))


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("x,y\n1,a\n2,b\n", {"network.label": None}, "name the `label`"),
        ("x,y\n1,a\n2,b\n", {}, "none to test on"),
        ("x,y\n1,a\n2,a\n", {}, "two or more classes"),
        ("x,y\n1,a\nnan,b\n", {}, "mine.csv.*3"),
        ("x,y\n1,a\n2,b\n", {"simplex.steps": 10}, "no cell uses"),
    ],
)
def test_a_bad_table_is_refused_before_any_work(text, overrides, message, tmp_path):
    (tmp_path / "mine.csv").write_text(text)
    overrides = {"network.data": tmp_path / "mine.csv", "network.label": "y"} | overrides
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("mmfld", overrides=overrides, progress=lambda *_: pytest.fail("ran"))


def test_without_torch_a_run_says_what_to_install(tmp_path):
    code = """
import sys; sys.modules["torch"] = None
import hwbed
try: hwbed.run("mmfld")
except hwbed.InputError as error: print(error)
"""
    assert "pip install torch" in subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, text=True
    )


def test_the_default_step_suits_a_wide_box(tmp_path):
    (tmp_path / "wide.py").write_text("def gaussian(x):\n    return 0.05 * (x - 3).square().mean()\n")
    own = {"functional": f"{tmp_path}/wide.py:gaussian", "domain": "box", "lower": [-50], "upper": [50]}
    hardware = {"check": False, "gpus": ["h200-sxm"]}
    overrides = {"own": own | {"particles": 500, "steps": 100}, "repeats": 1, "hardware": hardware}
    results = hwbed.run("mmfld", overrides=overrides, device="cpu")
    assert results.tables["particles"]["x_1"].std() == pytest.approx(1, abs=0.12)
    assert set(results.claims.query("kind == 'claim'")["verdict"]) == {"inconclusive"}  # One seed
