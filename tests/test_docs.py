"""The manual points at things that exist."""

import importlib
import re
import runpy

import pandas as pd
import pytest
from checkout import ROOT

from hwbed import catalog


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def rows(page, heading):
    section = (ROOT / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| ")][1:]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.stem
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_every_method_in_the_readme_has_its_scenario():
    scenarios = {
        catalog.find_scenario(row[1].strip(" `")) for row in rows("README.md", "The nineteen methods")
    }
    assert len(scenarios) == 19


def test_the_public_names_exist():
    table = rows("docs/python.md", "The public names")
    assert table
    for module, names in table:
        for name in re.findall(r"`([\w.]+)`", names):
            path, _, last = f"{module.strip(' `')}.{name}".rpartition(".")
            assert hasattr(importlib.import_module(path), last), name


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert "def read_trace(\n    path: str | Path,\n    *," in page
    assert page == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "run `python3 run.py api`"


def test_every_reference_file_is_shown_or_linked():
    linked = runpy.run_path(str(ROOT / "benchmarks/reference.py"))["linked"]
    for folder in (ROOT / "results/reference").iterdir():
        assert {path.name for path in folder.iterdir()} == linked(folder.name), folder.name


def test_the_readmes_verdicts_are_those_of_the_stored_headlines():
    words = {"holds": "Helps", "fails": "Does not help", "inconclusive": "Could not tell"}
    for _, scenario, verdict, *_ in rows("README.md", "The nineteen methods"):
        claims = pd.read_csv(ROOT / "results/reference" / scenario.strip(" `") / "claims.csv")
        (stored,) = claims.loc[claims["role"] == "headline", "verdict"]
        assert verdict.strip().startswith(words[stored]), scenario
