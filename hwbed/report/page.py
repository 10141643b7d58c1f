"""The report: one self-contained page, with the answer first."""

import base64
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from hwbed.core.display.headings import column_heading, title
from hwbed.core.display.number_text import plain_number
from hwbed.core.io.documents import inline
from hwbed.results import Results

_MOST_ROWS = 200


def cell_text(value: Any) -> str:
    """Write a table's value for a reader."""
    if pd.isna(value):
        return "–"
    if isinstance(value, bool | np.bool):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    return plain_number(value) if isinstance(value, float) else str(value)


def render(results: Results, pictures: Sequence[bytes]) -> str:
    """Return the page, given a PNG for each chart."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["cell"] = cell_text
    environment.filters["heading"] = lambda name: name if name in results.swept else column_heading(str(name))
    environment.filters["table_title"] = title
    environment.filters["inline"] = inline
    environment.filters["numeric"] = pd.api.types.is_numeric_dtype
    template = environment.from_string(
        (resources.files("hwbed.report") / "report.html").read_text(encoding="utf-8")
    )
    figures = [
        (chart, base64.b64encode(png).decode()) for chart, png in zip(results.charts, pictures, strict=True)
    ]
    return template.render(results=results, record=results.record, figures=figures, most=_MOST_ROWS)
