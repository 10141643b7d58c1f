"""The files of a run's folder."""

import io

from pydantic_core import to_json

from hwbed.core.csv_text import csv_bytes
from hwbed.folder import RECORD, Claim, digests_of, replace_results
from hwbed.report import render
from hwbed.results import Results


def save(results: Results, claim: Claim) -> None:
    tables = {"summary.csv": results.summary, "claims.csv": results.claims}
    tables |= {f"tables/{name}.csv": table for name, table in (results.overview | results.tables).items()}
    contents = {name: csv_bytes(table) for name, table in tables.items()} | results.files | _images(results)
    pictures = [contents[f"figures/{chart.name}.png"] for chart in results.charts]
    contents["report.html"] = render(results, pictures).encode()
    digests = digests_of(contents)
    record = results.record | {
        "basis": results.basis,
        "bases": results.bases,
        "conclusion": results.conclusion,
        "warnings": results.warnings,
        "failures": results.failures,
        "files": [RECORD, *contents],
        "sha256": digests,
    }
    contents[RECORD] = to_json(record, indent=1)
    replace_results(claim, contents, digests, results.record["inputs"])


def _images(results: Results) -> dict[str, bytes]:
    from hwbed.core import plotting

    images = {}
    with plotting.style():
        for chart in results.charts:
            plotting.stamp(chart.figure, results.basis_of(chart.name))
            plotting.settle(chart.figure)
            for kind, metadata in (("png", None), ("svg", {"Date": None})):
                buffer = io.BytesIO()
                chart.figure.savefig(buffer, format=kind, metadata=metadata)
                images[f"figures/{chart.name}.{kind}"] = buffer.getvalue()
    return images
