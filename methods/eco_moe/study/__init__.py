"""Turns the `eco-moe` study's settings into cells. A bad decoder or demo is refused before any runs."""

from hwbed.core.errors import require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.eco_moe.study.settings import FIXED_ARMS, EcoMoe
from hwbed.methods.eco_moe.study.summary import summarize
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs


def cells_of(settings: EcoMoe) -> list[Cell]:
    require_packages("eco-moe needs more packages", "torch", "mujoco", "cma", "safetensors")
    from hwbed.methods.eco_moe.study import cells
    from hwbed.methods.eco_moe.study.fixed_bodies import OnFixedBodies

    cells.require_usable(settings)
    made = [
        Cell(cells.Arm(settings, terrain, arm), {"part": "evolution", "terrain": terrain, "arm": arm})
        for terrain, arms in settings.arms.items()
        for arm in arms
    ]
    labels = {"part": "fixed bodies", "terrain": settings.fixed_ground}
    return made + [
        Cell(OnFixedBodies(settings, arm, index), labels | {"arm": arm, "set": index})
        for index in range(settings.fixed_bodies.sets)
        for arm in FIXED_ARMS
    ]


def jobs_of(settings: EcoMoe, context: Context) -> Jobs:
    from hwbed.methods.eco_moe.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=EcoMoe,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of),
    basis="simulated",
    one_thread=True,
)
