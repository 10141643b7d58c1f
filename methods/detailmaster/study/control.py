"""The control: a known loss of a few points, planted in a set of pictures that was scored."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from hwbed.methods.detailmaster.panel import Panel
from hwbed.methods.detailmaster.pictures import Picture, find_pictures
from hwbed.methods.detailmaster.records import Record
from hwbed.methods.detailmaster.rules import Rules
from hwbed.methods.detailmaster.scoring import scored

ONE_IN = 10


def mixed_up(
    panel: Panel,
    records: Sequence[Record],
    images: Path | Mapping[str, Picture],
    rules: Rules,
    items: pd.DataFrame,
) -> pd.DataFrame:
    """Return `items` as they are scored once every tenth prompt has the picture of the prompt before it."""
    pictures = find_pictures(images, list(items["image"].unique()))
    keys = list(pictures)
    wrong = {keys[at]: pictures[keys[at - 1]] for at in range(ONE_IN - 1, len(keys), ONE_IN)}
    mixed = items.copy()
    if wrong:
        again = scored(panel, [record for record in records if record.key in wrong], wrong, rules).items
        mixed.loc[mixed["image"].isin(wrong), "passed"] = again["passed"].array
    return mixed
