"""Turns the `triforces` study's settings into cells. Bad data or a bad network is refused before any runs."""

from hwbed.core.errors import InputError, about, require_packages
from hwbed.core.io.code_setting import Code
from hwbed.core.io.user_code import failure_in
from hwbed.core.study import Cell, Context
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.methods.shared.hardware_view.jobs import Costing, Jobs
from hwbed.methods.triforces.study.settings import LINEAR, Triforces
from hwbed.methods.triforces.study.summary import summarize

_DRAWS_TRIED = 20


def _require_packages(settings: Triforces) -> None:
    require_packages("triforces needs more packages", "torch", "ase", "safetensors")
    if "mace" in (settings.network, settings.control.network):
        from hwbed.methods.triforces.mace import imported

        imported()


def _has_every_element(settings: Triforces, size: int) -> bool:
    """Whether training sets of this size have all the elements that are tested."""
    from hwbed.methods.triforces.study.splits import corpus_of, elements_in

    corpus = corpus_of(settings)
    if size >= len(elements_in(corpus.train)):  # Those that bring a new element are drawn first.
        return True
    tested = elements_in([frame for frames in corpus.tests.values() for frame in frames])
    draws = (corpus.training_set(size, Context(repeat=draw)) for draw in range(_DRAWS_TRIED))
    return size > 0 and not any(tested - elements_in(draw) for draw in draws)


def _require_sizes(settings: Triforces) -> None:
    from hwbed.methods.triforces.study.splits import corpus_of

    count, least, most = len(corpus_of(settings).train), min(settings.sizes), max(settings.sizes)
    if most > count:
        raise InputError(f"there are only {count} structures to train on; got {most}.")
    if not _has_every_element(settings, least):
        raise InputError(f"{least} structures can miss some of the tested elements. Use more.")


def _require_usable(settings: Triforces, network: Code) -> None:
    """Try the user's network in a step of fitting and of pretraining, on two structures."""
    from hwbed.methods.triforces.fitting import fitting
    from hwbed.methods.triforces.pretraining import pretraining
    from hwbed.methods.triforces.study import splits
    from hwbed.methods.triforces.study.curves import model_of

    context = Context()
    try:
        if "curves" in settings.chosen:
            frames = splits.corpus_of(settings).training_set(2, context)
            for arm in ("both", "baseline"):
                fitting(model_of(settings, network, arm, context), frames, settings.training, 0).step()
        else:
            frames = splits.probed_of(settings).library[:2]
        pretraining(model_of(settings, network, "both", context), frames, settings.pretraining, 0).step()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{network.name} fails: {failure_in(network.path, error)}") from error


def cells_of(settings: Triforces) -> list[Cell]:
    _require_packages(settings)
    from hwbed.methods.triforces.study import curves, probes, splits

    made, main, name = [], settings.network, settings.network_name
    if "curves" in settings.chosen:
        splits.corpus_of(settings)  # Faults in the data are raised here, so that `sizes` is not blamed.
        with about("sizes"):
            _require_sizes(settings)
        sizes, control = tuple(sorted(settings.sizes)), settings.control.network
        made.append(Cell(curves.Linear(settings), {"part": "curves", "network": name, "arm": LINEAR}))
        for arm in settings.arms:
            work = curves.Curve(settings, main, arm, sizes, is_saved=arm == settings.arms[-1])
            made.append(Cell(work, {"part": "curves", "network": name, "arm": arm}))
        half = sizes[-1] // 2
        if settings.has_headline and half not in sizes and _has_every_element(settings, half):
            work = curves.Curve(settings, main, "matched", (half,))
            made.append(Cell(work, {"part": "curves", "network": name, "arm": "matched", "data": "half"}))
        for arm in settings.control_arms:
            work = curves.Curve(settings, control, arm, sizes[-1:])
            made.append(Cell(work, {"part": "curves", "network": control, "arm": arm}))
    if "probes" in settings.chosen:
        splits.probed_of(settings)
        made.append(Cell(probes.Probing(settings), {"part": "probes", "network": name, "arm": None}))
    if isinstance(main, Code):
        with about("network"):
            _require_usable(settings, main)
    return made


def _require_for_view(settings: Triforces) -> None:
    """Laying out the cells would generate every alloy, and the view needs one batch."""
    _require_packages(settings)
    if settings.data or isinstance(settings.network, Code):
        cells_of(settings)


def jobs_of(settings: Triforces, context: Context) -> Jobs:
    from hwbed.methods.triforces.study.hardware import jobs

    return jobs(settings, context)


STUDY = workload_study(
    settings=Triforces,
    cells=cells_of,
    summarize=summarize,
    costing=Costing(jobs_of, weightless=True, require=_require_for_view),
    one_thread=True,
)
