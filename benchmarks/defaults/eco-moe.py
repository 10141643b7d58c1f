"""Tries ECo-MoE's defaults on Gymnasium's Ant and HalfCheetah, beside one plain controller.

A latent stretches each leg, and strengthens its motors, by up to 40% either way. Distances are simulated, in
metres over 4 s, on fresh seeds. The table has means over the seeds, with 95% intervals for the champions.
Give a number of seeds for more than one.
"""

import sys
from functools import partial
from importlib.resources import files
from xml.etree import ElementTree

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.claims import mean_of
from hwbed.methods import eco_moe

LEGS = {"half_cheetah": 2, "ant": 4}


def _scale(element: ElementTree.Element, key: str, factor: float) -> None:
    if text := element.get(key):
        element.set(key, " ".join(f"{factor * float(number):g}" for number in text.split()))


def body(name: str, latent: NDArray[np.float64]) -> str:
    model = ElementTree.fromstring((files("gymnasium") / f"envs/mujoco/assets/{name}.xml").read_text())
    factors = 1 + 0.4 * np.tanh(latent).reshape(-1, 2)
    for leg, (length, strength) in zip(model.findall("worldbody/body/body"), factors, strict=True):
        for part in leg.findall(".//*"):
            for key in ("pos", "fromto", "size"):
                _scale(part, key, length)
        for joint in leg.iter("joint"):
            for motor in model.findall(f"actuator/motor[@joint='{joint.get('name')}']"):
                _scale(motor, "gear", strength)
    return ElementTree.tostring(model, encoding="unicode")


def row(name: str, controller: str, seeds: int) -> dict[str, object]:
    runs = [
        eco_moe.evolve(partial(body, name), 2 * LEGS[name], controller=controller, seed=seed, device="cpu")
        for seed in range(seeds)
    ]
    fresh = pd.concat(run.fresh for run in runs)
    distances = fresh["distance_m"]
    return {
        "body": name,
        "controller": controller,
        "first generation": distances.loc[["first generation"]].mean(),
        "last generation": distances.loc[["last generation"]].mean(),
        "champion": mean_of(distances.loc[["champion"]]).text(".2f"),
        "champion fell": fresh.loc[["champion"], "fell"].mean(),
        "invalid or unstable": sum((run.robots["status"] != "ok").sum() for run in runs),
    }


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 1
    rows = [row(name, controller, seeds) for name in LEGS for controller in ("mixture", "single")]
    print(pd.DataFrame(rows).round(2).to_string(index=False))
