"""The `ifci` study: the exhaustive table, both shipped scenarios at a tiny size, and users' inputs."""

import runpy

import numpy as np
import pandas as pd
import pytest
from checkout import ROOT

import hwbed
from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.methods.ifci import enumeration
from hwbed.methods.ifci.study import cells, claims
from hwbed.methods.ifci.study.cells import OnEveryClass
from hwbed.methods.ifci.study.settings import EXAMPLE, Exhaustive
from hwbed.methods.ifci.study.simulation import simulate

AB = [[], ["A", "B"]]
TINY = {"exhaustive": [{"nodes": 3, "targets": AB}], "trials.samples": 200, "trials.nodes": 4}


def counted(nodes, targets):
    return OnEveryClass(Exhaustive(nodes=nodes, targets=targets)).run(Context()).metrics


@pytest.mark.parametrize(
    ("nodes", "targets", "expected"),
    [(3, [[]], [200, 56, 11, 0, 0]), (3, AB, [200, 74, 30, 4, 0]), (4, AB, [34752, 3997, 1269, 394, 30])],
)
def test_the_exhaustive_table(nodes, targets, expected):
    row = counted(nodes, targets)
    assert [
        row[name] for name in ("admgs", "imags", "classes", "incomplete_ifci", "incomplete_local")
    ] == expected
    assert row["incomplete_enumeration"] == row["wrong_marks"] == row["miscounted"] == 0


def test_a_resumed_run_keeps_its_graph(tmp_path):
    def stop(done, total):
        if done == total:
            raise KeyboardInterrupt

    scenario = {"study": "ifci", "parts": ["graph"]}
    with pytest.raises(KeyboardInterrupt):
        hwbed.run(scenario, out=tmp_path / "out", progress=stop)
    resumed, whole = hwbed.run(scenario, out=tmp_path / "out"), hwbed.run(scenario)
    assert resumed.record["resumed_cells"] == 1
    assert (resumed.listings, resumed.files["graph.dot"]) == (whole.listings, whole.files["graph.dot"])


def test_the_checks_catch_a_broken_realizability_test(monkeypatch):
    monkeypatch.setattr(enumeration._Fillings, "_is_realizable", lambda *_: False)
    failed = [c.statement for c in claims.of_classes(pd.DataFrame([counted(3, AB)])) if c.verdict == "fails"]
    assert failed == ["The enumeration lists as many I-MAGs as the class has"]


@pytest.mark.parametrize(("name", "repeats"), [("ifci", 2), ("ifci-full", 1)])
def test_the_shipped_scenarios(name, repeats):
    results = hwbed.run(name, overrides=TINY | {"repeats": repeats})
    assert results.ok, results.failures
    assert "Of 30 classes of small graphs, I-FCI leaves 4 incomplete" in results.conclusion
    assert [chart.name for chart in results.charts] == ["graph_pag", "classes", "trials"]
    assert (results.claims["kind"] == "check").sum() == 7
    assert results.claims["role"].tolist()[:2] == ["headline", "control"]
    assert results.overview["gains"]["rows"].tolist() == [20, 100, 200, np.inf]
    assert results.overview["endings"]["trials"].tolist() == [repeats] * 2
    assert results.overview["trials"].query("tests == 'oracle' and arm == 'enumeration'")["shd"].sum() == 0


@pytest.mark.parametrize(("broken", "lost"), [(100, "control"), (200, "headline")])
def test_an_arm_that_fails_loses_no_other(monkeypatch, broken, lost):
    discover = cells._discover

    def failing(settings, **arguments):
        if len(arguments["data"]) == 3 * broken:
            raise ValueError("no luck")
        return discover(settings, **arguments)

    monkeypatch.setattr(cells, "_discover", failing)
    trials = {"samples": 200, "nodes": 4, "bidirected": [0.5]}
    results = hwbed.run({"study": "ifci", "parts": ["trials"], "trials": trials})
    assert not results.ok and f"The arm on {broken} rows failed" in results.warnings[0]
    assert results.overview["gains"]["rows"].tolist() == [20, 300 - broken, np.inf]
    judged = results.claims.set_index("role")["measured"]
    assert judged.get(lost, "no seeds").startswith("no seeds")


@pytest.mark.parametrize(
    ("completed", "half", "verdict"), [(1.5, 2.5, "holds"), (1.9, 2.5, "fails"), (1.5, 2, "inconclusive")]
)
def test_the_headline_needs_a_gain_that_matters_and_its_control(completed, half, verdict):
    shds = [(100, "ifci", 2), (100, "enumeration", completed), (50, "ifci", half), (50, "enumeration", 0)]
    scores = pd.DataFrame(
        {"repeat": seed, "bidirected": density, "rows": rows, "arm": arm, "shd": shd + seed}
        for seed in range(8)
        for density in (0.5, 0.8)
        for rows, arm, shd in shds
    )
    headline, _ = claims.of_trials(scores, 100)
    assert headline.verdict == verdict and headline.measured.startswith(f"{2 - completed:+.2f}")
    assert "8 seeds" in headline.measured  # A seed's two trials are one sample.


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A user's scenario. The table has a column of environments, 0/1 columns, and rows to leave out."""
    table = simulate(np.random.default_rng(0), EXAMPLE.admg, [*AB, ["D"]], 2000)
    table = table.assign(drug=table["environment"] > 0, spoiled=1 * (table["environment"] == 2))
    table.loc[5000, "A"] = np.nan
    path = tmp_path_factory.mktemp("data") / "cells.csv"
    table.round(4).to_csv(path, index=False)
    targets = {0: [], 1: ["A", "B"]}
    keys = {"environment": "environment", "targets": targets, "leave_out": 2, "variables": [*"ABCD"]}
    return {"data": path, **keys}


def test_a_users_table_is_all_that_the_run_is_about(own, tmp_path):
    (tmp_path / "known.txt").write_text("Graph Edges:\n1. B --> A\nC -> A\nB->D\n")
    results = hwbed.run("ifci", out=tmp_path / "out", overrides=own | {"known_graph": tmp_path / "known.txt"})
    assert results.ok and len(results.summary) == 1
    assert results.conclusion.startswith(
        "The graph of cells.csv has 4 edges, with 1 mark beyond I-FCI's; no more"
    )
    assert '"B" -> "A"' in (tmp_path / "out/data.dot").read_text()
    assert results.tables["data_compelled"][["edge", "at"]].to_numpy().tolist() == [["B --> A", "B"]]
    assert results.overview["known_graph"].iloc[-1].tolist() == ["enumeration", 3, 4, 2, 2, 2]


def test_flag_columns_and_a_users_graph_at_the_cap(own):
    flags = {"environment": ["drug", "spoiled"], "targets": {"none": [], "drug": ["A", "B"]}}
    graph = EXAMPLE.model_dump(mode="json")
    overrides = own | flags | {"leave_out": "drug+spoiled", "graph": graph, "max_candidates": 2}
    results = hwbed.run("ifci", overrides=overrides)
    assert results.summary["status"].tolist() == ["capped"] * 2
    assert results.files["data.dot"] == results.files["graph.dot"]
    assert "cap of 2 candidates" in results.warnings[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"leave_out": []}, "targets: the data also has 2"),
        ({"leave_out": 3}, "leave_out: unknown environment '3'"),
        ({"leave_out": [], "targets": {0: [], 1: [], 2: []}}, "cells.csv, line 5002: A"),
        ({"targets": {0: [], 1: "E"}}, "targets: the target 'E' is not a variable"),
        ({"environment": []}, "environment: name the column"),
        ({"environment": ["drug", "environment"]}, "line 4002: environment is 2, but"),
        ({"variables": ["A", "B", "drug"]}, "data: 'drug' is constant in the environment '0'"),
        ({"trials.nodes": 4}, "trials: no cell uses this setting"),
        ({"graph": {"directed": [["A", "B"], ["B", "A"]]}}, "graph: the graph has a cycle"),
        ({"exhaustive": [{"nodes": 3, "targets": ["D"]}]}, "unknown node 'D'"),
        ({"trials.environments": 17}, "only 16 distinct sets"),
    ],
)
def test_bad_settings_are_refused_before_any_cell(own, overrides, message):
    with pytest.raises(InputError, match=message):
        hwbed.run("ifci", overrides=own | overrides)


def test_a_known_graph_with_a_stranger(own, tmp_path):
    (tmp_path / "known.txt").write_text("A -> B\nA -> Z\n")
    with pytest.raises(InputError, match="line 2: 'Z' is not a variable"):
        hwbed.run("ifci", overrides=own | {"known_graph": tmp_path / "known.txt"})


def test_sachs_runs_from_the_file_as_published(data):
    sachs = runpy.run_path(str(ROOT / "benchmarks/reference.py"))["overrides"]("ifci")
    results = hwbed.run("ifci", overrides=sachs | {"parts": ["data"], "max_conditioning": 0})
    assert results.ok and results.summary["status"].tolist() == ["empty"]
    assert {"raf", "mek"} in [{*row} for row in results.tables["data_edges"][["left", "right"]].to_numpy()]
    assert results.overview["known_graph"]["known_edges"].tolist() == [20] * 3
