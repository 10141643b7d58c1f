"""Writes a run's folder. It replaces the files of an earlier run, and no others."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

from hwbed.core.errors import InputError
from hwbed.report import render
from hwbed.results import Results

_OUR_NAMES = ("run.json", "summary.csv", "claims.csv", "report.html", "figures", "tables", "files")
_PRODUCTS = (
    *("profile.yaml", "bands.yaml", "fitted_runs.csv", "preset.json", "data.dot", "graph.dot"),
    *("sampler.safetensors", "champion.safetensors", "champion.xml", "model.safetensors"),
    *("winner.yaml", "vllm-serve.sh"),
)


def _earlier_files(folder: Path) -> set[str] | None:
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        names = set(record["files"]) if "hwbed" in record["versions"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return names and {
        name
        for name in names
        if Path(name).parts[0] in (*_OUR_NAMES, *_PRODUCTS) and ".." not in Path(name).parts
    }


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"cannot write results to {folder}: {error.strerror}. Choose another --out."
        ) from error


def claim_folder(folder: Path) -> None:
    """Make sure, before any work, that the results can go here."""
    require_writable(folder)
    if _earlier_files(folder) is None:
        for name in _OUR_NAMES:
            if (folder / name).exists():
                raise InputError(
                    f"{folder / name} exists and is not from an hwbed run. Choose another --out."
                )


def save(results: Results, folder: Path) -> None:
    contents = _contents(results)
    # An earlier run's file that this run read, such as a profile to refine, is the user's now.
    inputs = results.record["inputs"]
    earlier = {name for name in _earlier_files(folder) or () if str((folder / name).resolve()) not in inputs}
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
            staged = {name: Path(staging, str(index)) for index, name in enumerate(contents)}
            for name, path in staged.items():  # A full disk stops us here, with the earlier run intact.
                path.write_bytes(contents[name])
            for name, path in staged.items():
                target = folder / name
                target.parent.mkdir(parents=True, exist_ok=True)
                if target.exists() and name not in earlier:
                    target.rename(
                        target.with_name(f"{target.stem}.kept-{target.stat().st_mtime_ns}{target.suffix}")
                    )
                path.replace(target)
    except OSError as error:
        raise InputError(f"cannot write results to {folder}: {error.strerror}.") from error
    for name in earlier - contents.keys():
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def _contents(results: Results) -> dict[str, bytes]:
    tables = {"summary.csv": results.summary, "claims.csv": results.claims}
    tables |= {f"tables/{name}.csv": table for name, table in (results.overview | results.tables).items()}
    contents = {
        name: table.to_csv(index=False, lineterminator="\n").encode() for name, table in tables.items()
    }
    contents |= results.files
    contents |= _images(results)
    pictures = [contents[f"figures/{chart.name}.png"] for chart in results.charts]
    contents["report.html"] = render(results, pictures).encode()
    record = results.record | {
        "basis": results.basis,
        "bases": results.bases,
        "conclusion": results.conclusion,
        "warnings": results.warnings,
        "failures": results.failures,
        "files": ["run.json", *contents],
    }
    # First, so that a folder is known as ours however early the writing stops.
    return {"run.json": json.dumps(record, indent=1, ensure_ascii=False).encode()} | contents


def _images(results: Results) -> dict[str, bytes]:
    from hwbed.core import plotting

    images = {}
    with plotting.style():
        for chart in results.charts:
            plotting.stamp(chart.figure, results.basis_of(chart.name))
            for kind, metadata in (("png", None), ("svg", {"Date": None})):
                buffer = io.BytesIO()
                chart.figure.savefig(buffer, format=kind, metadata=metadata)
                chart.figure.set_layout_engine("none")  # The second format keeps the first's layout.
                images[f"figures/{chart.name}.{kind}"] = buffer.getvalue()
    return images
