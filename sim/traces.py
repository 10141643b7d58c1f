"""Trace files, recognised by their columns."""

import functools
import itertools
import re
from pathlib import Path

import numpy as np

from hwbed.core.files import InputFile
from hwbed.core.tables import Layout, read_table, value_text
from hwbed.sim.prefixes import Prefixes
from hwbed.sim.traffic import LATEST_S, Traffic

_IDS = "hash_ids"
_MISSING = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "nil", "-", "--", "?", ".", "\\n"}
# Each layout names its input and output columns, then its time column. The value is the seconds
# in a bare number of that column; Azure has dates alone.
_TIME_UNIT_S = {
    Layout("hwbed", ("input_tokens", "output_tokens"), ("arrival_s", _IDS), (_IDS,)): 1.0,
    Layout("Azure", ("ContextTokens", "GeneratedTokens"), ("TIMESTAMP",)): None,
    Layout("Mooncake", ("input_length", "output_length"), ("timestamp", _IDS), (_IDS,)): 1e-3,
    Layout("BurstGPT", ("Request tokens", "Response tokens"), ("Timestamp",)): 1.0,
    Layout("Vidur", ("num_prefill_tokens", "num_decode_tokens"), ("arrived_at",)): 1.0,
}


def _ids(cell: object) -> list[str]:
    """A mark for a missing value ends the list. As an id, it would make unlike prompts alike."""
    text = " ".join(map(str, cell)) if isinstance(cell, np.ndarray) else value_text(cell)
    ids = re.findall(r"[^\s,;|\[\](){}'\"]+", text)
    return list(itertools.takewhile(lambda each: each.lower() not in _MISSING, ids))


def read_trace(path: str | Path) -> Traffic:
    """Read an Azure, Mooncake, BurstGPT, Vidur or hwbed trace.

    Requests come back in order of time, ties in file order, and the first arrives at 0.
    """
    table = read_table(Path(path), list(_TIME_UNIT_S))
    inputs, outputs = (table.counts(column) for column in table.layout.required)
    time, prefixes = table.layout.optional[0], None
    if _IDS in table.columns:
        prefixes = Prefixes(map(_ids, table.columns[_IDS]))
    if time not in table.columns:
        return Traffic(inputs, outputs, prefixes=prefixes)
    arrival_s = table.seconds(time, _TIME_UNIT_S[table.layout])
    if arrival_s.max() > LATEST_S:
        raise table.error(time, int(arrival_s.argmax()), "is over 30 years after the first. Check its unit.")
    order = np.argsort(arrival_s, kind="stable")
    return Traffic(
        inputs[order], outputs[order], arrival_s=arrival_s[order], prefixes=prefixes and prefixes[order]
    )


@functools.lru_cache(maxsize=4)
def recorded_trace(file: InputFile) -> Traffic:
    """Read a trace once for all the cells that replay it."""
    return read_trace(file.path)
