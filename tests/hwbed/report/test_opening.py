import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from rich.cells import cell_len

import hwbed
from hwbed.core.study import Summary

pytestmark = pytest.mark.usefixtures("toy")
CARD = {"Rent": "8 × <i>推論</i>, as 4 replicas of 2", "An hour": "22.40 EUR"}
SCRIPT = "vllm serve model " + "--flag value " * 12 + "\\\n  --last"


@pytest.fixture(autouse=True)
def with_a_headline(toy, monkeypatch):
    module = import_module("toy_study")
    summary = Summary("The detail.", headline="Rent <b>eight</b>.", card=CARD, listings=[SCRIPT])
    monkeypatch.setattr(module, "STUDY", replace(module.STUDY, summarize=lambda _: summary, metrics=()))


def test_the_headline_card_and_conclusion_come_in_that_order(cli):
    out = cli("run", "toy.yaml", "--jobs", 1).out
    first, _, *card, _, conclusion = out.splitlines()[:8]
    assert (first, conclusion) == ("Rent <b>eight</b>. (Measured.)", "The detail.")
    assert "An hour  22.40 EUR" in card[2] and len(set(map(cell_len, card))) == 1
    assert SCRIPT in out
    page = Path("results/toy/report.html").read_text(encoding="utf-8")
    parts = [
        "<h1>Rent &lt;b&gt;eight",
        "is measured",
        "&lt;i&gt;推論",
        "<dd>22.40 EUR</dd>",
        ">The detail.</p>",
    ]
    assert sorted(parts, key=page.index) == parts
    record = json.loads(Path("results/toy/run.json").read_text(encoding="utf-8"))
    assert (record["headline"], record["card"]) == ("Rent <b>eight</b>.", CARD)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("raise", "2 of this run's 6 parts failed"), ("check", "did not pass its own checks")],
)
def test_a_run_that_went_wrong_gives_no_advice_at_the_top(fault, words):
    results = hwbed.run("toy.yaml", overrides={"fault": fault, "faulty_x": 2})
    assert words in results.headline and not results.card and results.conclusion == "The detail."
