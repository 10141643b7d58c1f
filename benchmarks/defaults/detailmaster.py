"""DetailMaster's default evaluator on real photographs, beside the same judge asked of the whole picture.

The photographs ship in scikit-learn and Matplotlib. Each has a true prompt and a false one. The statements
are model-labelled. The arguments name a judge in place of the default, and a cache for replies.
"""

import sys
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import pandas as pd
from PIL import Image

from hwbed.methods import detailmaster as dm
from hwbed.methods.detailmaster import questions, replies
from hwbed.methods.detailmaster.default_judge import JUDGE
from hwbed.methods.detailmaster.panel import convened

Pair = tuple[str, str]
"""What is true, and then what is false."""


class Photograph(NamedTuple):
    file: str
    characters: dict[str, tuple[Pair, Pair]]
    """Each one's attribute and region."""
    absent: tuple[str, str]
    background: Pair
    relation: Pair


SETS = {
    "scikit-learn: outdoors": [
        Photograph(
            "sklearn/datasets/images/china.jpg",
            {
                "pagoda": (("with several roofs", "made of glass"), ("left", "right")),
                "lake": (("calm", "frozen"), ("right", "upper left")),
            },
            ("airplane", "elephant"),
            ("a pale sky", "a starry night sky"),
            ("The pagoda is left of the lake.", "The pagoda is right of the lake."),
        ),
        Photograph(
            "sklearn/datasets/images/flower.jpg",
            {"flower": (("orange", "blue"), ("middle", "upper right"))},
            ("bee", "vase"),
            ("blurred green leaves", "a brick wall"),
            ("The flower is in front of the leaves.", "The flower is hidden behind the leaves."),
        ),
    ],
    "Matplotlib: a portrait": [
        Photograph(
            "matplotlib/mpl-data/sample_data/grace_hopper.jpg",
            {
                "hat": (("with a gold badge", "made of straw"), ("upper", "lower")),
                "flag": (("with white stars", "green"), ("upper left", "lower right")),
            },
            ("cat", "laptop"),
            ("a blue backdrop with a flag", "a busy street"),
            ("The flag is behind the woman.", "The woman is holding the flag."),
        ),
    ],
}


def record(index: int, photograph: Photograph, *, truth: bool) -> dict[str, Any]:
    side = 0 if truth else 1
    attributes = {name: [pair[side]] for name, (pair, _) in photograph.characters.items()}
    if not truth:
        attributes |= {name: [] for name in photograph.absent}
    return {
        "dataset_target": "photograph",
        "image_id": str(index),
        "polished_prompt": f"The {truth} statements about {photograph.file}.",
        "character_attributes": [
            {"main_character": name, "characteristics_list": texts, "cls": "object"}
            for name, texts in attributes.items()
        ],
        "character_locations": [
            {"main_character": name, "position": f"The {pair[side]} part of the image"}
            for name, (_, pair) in photograph.characters.items()
        ],
        "scene_attributes": [
            {"scene_attribute": "background", "content": f"The background is {photograph.background[side]}."},
            {"scene_attribute": "spatial", "content": [photograph.relation[side]]},
        ],
    }


def picture(photograph: Photograph) -> Image.Image:
    package, _, path = photograph.file.partition("/")
    return Image.open(str(files(package) / path)).convert("RGB")


def plain_question(item: dict[Any, Any]) -> str:
    statement = {
        "presence": f"Is there a {item['character']} in the image?",
        "attributes": f"Is the {item['character']} {item['text']}?",
        "location": f"Is the {item['character']} in {item['text'].lower()}?",
    }.get(item["dimension"], f'Is this true of the image? "{item["text"]}"')
    return f"{statement} {questions.YES_OR_NO}"


def verdicts(photographs: list[Photograph], models: dict[str, Any]) -> Iterator[pd.DataFrame]:
    for index, photograph in enumerate(photographs):
        records = [dm.Record(**record(index, photograph, truth=truth)) for truth in (True, False)]
        image = picture(photograph)
        arms = {"default": dm.Rules(), "the paper's": dm.Rules(location="judge")}
        for arm, rules in arms.items():
            items = dm.evaluate(records, {records[0].key: image}, rules=rules, **models).items
            items = items.assign(truth=items["record"] == 0)
            # The false prompt names the real characters too.
            repeated = (items["kind"] == "presence") & items["character"].isin(photograph.characters)
            items = items[items["truth"] | ~repeated]
            yield items.assign(arm=arm)
        with convened(matcher=None, **models) as panel:
            asked = [plain_question(item) for item in items.to_dict("records")]
            answers = panel.ask(image, asked, questions.ANSWER_TOKENS)
        passed = pd.array([replies.yes_or_no(each) for each in answers], dtype="boolean")
        yield items.assign(arm="the judge alone", passed=passed)


def counts(items: pd.DataFrame) -> str:
    true, false = items.loc[items["truth"], "passed"], items.loc[~items["truth"], "passed"]
    return f"{true.sum()}/{len(true)}; {(~false).sum()}/{len(false)}"


def main(judge: str = JUDGE, cache: str | None = None) -> None:
    models = {"detector": dm.OwlDetector(), "judge": dm.VisionJudge(judge), "cache": cache}
    print("True statements passed; false ones failed. Measured.")
    for name, photographs in SETS.items():
        items = pd.concat(verdicts(photographs, models))
        table = {
            arm: {dimension: counts(own) for dimension, own in rows.groupby("dimension", sort=False)}
            for arm, rows in items.groupby("arm", sort=False)
        }
        print(f"\n{name}", pd.DataFrame(table).T.to_string(), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
