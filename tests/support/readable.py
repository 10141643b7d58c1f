"""The rules that the report of every shipped study keeps."""

import re

from rich.cells import cell_len

from hwbed import catalog
from hwbed.cli.terminal import table_lines
from hwbed.results import ALL_FAILED, NOT_SUMMARIZED

JARGON = re.compile(r"\b(TTFT|TPOT|p99|SHD|AUROC|cells?|arms?|band|nan|None\b(?! of))\b")


def require(results):
    entry = catalog.studies().get(results.record["scenario"]["study"])
    if (
        entry is None
        or not entry.value.startswith("hwbed.")
        or results.conclusion in (ALL_FAILED, NOT_SUMMARIZED)
    ):
        return
    headline = results.headline
    assert 20 < len(headline) <= 140 and headline.endswith(".") and ". " not in headline, headline
    assert headline not in results.conclusion, headline
    assert not JARGON.search(headline), headline
    for table in list(results.overview.values())[:1]:
        for line, _ in table_lines(table, results.swept, 100):
            assert cell_len(line) <= 100 or " " not in line.strip(), line
