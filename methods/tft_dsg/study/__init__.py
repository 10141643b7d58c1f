"""Turns the `tft-dsg` study's settings into cells. Bad files or a bad text encoder are refused first."""

from hwbed.core.errors import about, require_packages
from hwbed.core.study import Cell, Context
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs
from hwbed.methods.tft_dsg.study.settings import FEATURES, TftDsg
from hwbed.methods.tft_dsg.study.summary import summarize


def cells_of(settings: TftDsg) -> list[Cell]:
    require_packages("tft-dsg needs more packages", "torch", "transformers", "safetensors")
    from hwbed.methods.tft_dsg.study import cells, corpus
    from hwbed.methods.tft_dsg.text import TextEncoder

    references = corpus.require_usable(settings.data) if settings.data else []
    with about("text_encoder"):
        TextEncoder(settings.text_encoder.source, device="cpu")._tokens(each.text for each in references)
    made, shared = [], cells.Shared(settings)
    if "grounding" in settings.chosen:
        made.append(Cell(cells.Arms(shared), {"part": "grounding"}))
    if "relations" in settings.chosen:
        for features in FEATURES:
            made.append(Cell(cells.Relations(settings, features), {"part": "relations", "arm": features}))
    return made


def _require_for_view(settings: TftDsg) -> None:
    require_packages("tft-dsg needs more packages", "torch", "transformers")
    from hwbed.methods.tft_dsg.study import corpus

    if settings.data:
        corpus.require_usable(settings.data)


def jobs_of(settings: TftDsg, context: Context) -> Jobs:
    from hwbed.methods.tft_dsg.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=TftDsg,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of, weightless=True, require=_require_for_view),
    one_thread=True,
)
